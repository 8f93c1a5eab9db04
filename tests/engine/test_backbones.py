"""Other architectures, precisions, chat templates and long contexts."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from peft import PeftModel
from tiny import (
    ANSWERS,
    QUESTIONS,
    assert_same,
    both_kinds,
    build_backbone,
    check_against_peft,
    cpu_only,
    plain_logprobs,
    plain_tokens,
    random_ensemble,
    run_script,
    same_bits,
    use_paging,
    weights,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.data.example import Example
from lora_ens.engine import distributed
from lora_ens.engine.backbone import Backbone
from lora_ens.engine.forward import PrefixCache
from lora_ens.engine.loading import precision
from lora_ens.engine.matmul import uses_onednn
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.training import trainer

CHAT = "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}<|endoftext|>\n"
CHAT += "{% endfor %}<|endoftext|>bot\n"
LONG = " ".join(f"Filler {n}." for n in range(150)) + " The QUOKKA sleeps here. " + "More filler. " * 100


@both_kinds
@pytest.mark.parametrize("kind", ["gpt_neox", "mistral", "qwen2", "qwen3"])
def test_tiny_architectures_equal_peft(kind, activated, tmp_path):
    backbone = Backbone(build_backbone(tmp_path / "backbone", kind))
    check_against_peft(backbone, random_ensemble(backbone, 2, activated=activated), tmp_path / "ensemble")


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_backbones_equal_peft(name, tmp_path):
    backbone = Backbone(name)
    check_against_peft(backbone, random_ensemble(backbone, 2, activated=True, size=0.02), tmp_path, rows=3)


def test_a_sliding_window_bounds_the_length_and_is_exact_within_it(tmp_path):
    backbone = Backbone(build_backbone(tmp_path / "backbone", "mistral", sliding_window=200))
    check_against_peft(backbone, random_ensemble(backbone, 2), tmp_path / "ensemble")
    with pytest.raises(LoraEnsError, match="reads at most 200"):
        random_ensemble(backbone).predict(["x" * 200])


def reference(backbone, precision):
    """Transformers' own 4-bit model, or the plain one with its weights rounded alike."""
    if precision == "nf4":
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
        model = AutoModelForCausalLM.from_pretrained(
            backbone.name, quantization_config=config, device_map="cpu"
        )
        for name in backbone.layers:  # on some CPUs its kernel would compute in bf16
            model.get_submodule(name).support_avx512bf16_for_cpu = False
        return model
    model = AutoModelForCausalLM.from_pretrained(backbone.name)
    for name in backbone.layers:
        weight = model.get_submodule(name).weight.data
        step = weight.half().abs().amax(dim=int(not backbone.is_conv1d), keepdim=True).float() / 127
        weight.copy_(weight.bfloat16() if precision == "bf16" else (weight.half() / step).round() * step)
    return model


@cpu_only("the reference multiplies in fp32, and a GPU in bf16")
@pytest.mark.parametrize("precision", ["bf16", "int8", "nf4"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_lower_precisions_equal_peft_and_learn(kind, precision, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_ens.engine.loading.precision.has_bf16_matmul", lambda: False)
    name = build_backbone(
        tmp_path / "backbone", kind, hidden_size=64, **{"intermediate_size": 64} if kind == "llama" else {}
    )
    backbone = Backbone(name, precision)
    ensemble = random_ensemble(backbone, 1)
    ensemble.save_pretrained(tmp_path / "e")
    model, scored = (
        PeftModel.from_pretrained(reference(backbone, precision), tmp_path / "e/seed-0").eval(),
        ensemble.score(QUESTIONS, ANSWERS),
    )
    with torch.no_grad():
        for row, p in zip(QUESTIONS, scored):
            np.testing.assert_allclose(
                p.token_logprobs[0], plain_logprobs(model, *plain_tokens(backbone, row)), atol=0.02
            )
    assert_same(scored, LoraEnsemble.from_pretrained(tmp_path / "e").score(QUESTIONS, ANSWERS))
    full = LoraEnsemble.from_pretrained(tmp_path / "e", precision="fp32")
    assert (
        full.backbone.precision != backbone.precision
        and full.score(QUESTIONS, ANSWERS)[0].likelihood != scored[0].likelihood
    )
    learner = LoraEnsemble(backbone, 1).fit(QUESTIONS, epochs=40, learning_rate=0.02)
    assert [p.answer for p in learner.predict(QUESTIONS)] == ANSWERS


@pytest.mark.skipif(
    not (precision.has_bf16_matmul() or torch.cuda.is_available()), reason="this CPU has no bf16 instructions"
)
def test_bf16_products_stay_close_to_fp32_ones(gpt2):
    rounded, full = (random_ensemble(own, activated=True) for own in (Backbone(gpt2.name, "bf16"), gpt2))
    for one, other in zip(rounded.score(QUESTIONS, ANSWERS), full.score(QUESTIONS, ANSWERS)):
        np.testing.assert_allclose(one.token_logprobs, other.token_logprobs, atol=0.15)


def test_the_fast_preset_adapts_upper_blocks_and_learns(tmp_path):
    name = build_backbone(tmp_path / "backbone", "llama", num_hidden_layers=4)
    ensemble = LoraEnsemble(name, 2, preset="fast").fit(QUESTIONS, epochs=60, learning_rate=0.02)
    ensemble.save_pretrained(tmp_path / "e")
    loaded = LoraEnsemble.from_pretrained(tmp_path / "e")
    assert [p.answer for p in loaded.predict(QUESTIONS)] == ANSWERS
    assert loaded.backbone.weights == ("w8a8" if uses_onednn(loaded.backbone.device) else "bf16")
    assert not any(".0." in layer for layer in loaded._roster.stack.factors)
    with pytest.raises(LoraEnsError, match="first_block is 4; it must be a whole number from 0 to 3"):
        LoraEnsemble(loaded.backbone, first_block=4)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("halved", [False, True])
def test_gradient_checkpointing_changes_no_weight(backbone, paged, halved, monkeypatch):
    monkeypatch.setattr(backbone, "halved", halved)
    use_paging(backbone, paged, monkeypatch)
    plain, saving = (
        LoraEnsemble(backbone, 2, dropout=0.2).fit(QUESTIONS, epochs=3, gradient_checkpointing=own)
        for own in (False, True)
    )
    assert not torch.equal(weights(plain, "seed-1"), weights(LoraEnsemble(backbone, 2), "seed-1"))
    torch.testing.assert_close(weights(saving, "seed-1"), weights(plain, "seed-1"), atol=1e-5, rtol=0)


@torch.no_grad()
def test_a_chat_template_wraps_the_example_and_its_tokens_cannot_be_typed(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(name := build_backbone(tmp_path / "backbone", "llama"))
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(name)
    ensemble = random_ensemble(Backbone(name), 1)
    ensemble.save_pretrained(tmp_path / "e")
    loaded = LoraEnsemble.from_pretrained(tmp_path / "e")
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template([{"role": "user", "content": "Mill.\nQuestion: Why?"}], tokenize=False)
    )
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name), tmp_path / "e/seed-0")
    [p] = loaded.score([{"context": "Mill.", "prompt": "Why?"}], ["So"])
    np.testing.assert_allclose(
        p.token_logprobs[0], plain_logprobs(model, prompt, tokenizer.encode("So<|endoftext|>")), atol=1e-3
    )
    [typed] = encoder_for(loaded._roster, loaded._manifest).prompts([Example("<|endoftext|>")])
    assert typed.adapted.count(tokenizer.eos_token_id) == 3 and p.answer == "So"


@both_kinds
@same_bits()
def test_a_long_context_is_cut_to_a_visible_excerpt_alike_in_training_and_answering(gpt2, activated, caplog):
    ensemble, row = (
        random_ensemble(gpt2, 1, activated=activated),
        {"context": LONG, "prompt": "quokka?", "answer": "x"},
    )
    short, p = ensemble.predict([QUESTIONS[0], row], max_new_tokens=3)
    cut = row | {"context": LONG[slice(*p.excerpt)]}
    assert short.excerpt is None and "QUOKKA" in cut["context"] and len(cut["context"]) > 900
    assert_same([p], ensemble.predict([cut], max_new_tokens=3))
    whole, part = (ensemble.with_members(["seed-0"]).fit([own], epochs=1) for own in (row, cut))
    assert (
        torch.equal(weights(whole, "seed-0"), weights(part, "seed-0"))
        and "1 contexts are too long" in caplog.text
    )
    with pytest.raises(LoraEnsError, match="limit is 1,000,000"):
        ensemble.predict([row | {"context": "x" * 1_000_001}])


def test_forty_members(llama):
    ensemble = LoraEnsemble(llama, 40).fit(QUESTIONS, epochs=2)
    alone = LoraEnsemble(llama, 1, seed=39).fit(QUESTIONS, epochs=2)
    torch.testing.assert_close(weights(ensemble, "seed-39"), weights(alone, "seed-39"), atol=1e-4, rtol=0)
    together = ensemble.predict(QUESTIONS, max_new_tokens=3)
    assert [p.samples[39] for p in together] == [p.answer for p in alone.predict(QUESTIONS, max_new_tokens=3)]


@pytest.mark.parametrize("paged", [False, True])
def test_bf16_arithmetic_trains_and_stays_near_fp32(backbone, paged, monkeypatch):
    ensemble = random_ensemble(backbone, activated=True)
    full = ensemble.score(QUESTIONS, ANSWERS)
    use_paging(backbone, paged, monkeypatch)
    monkeypatch.setattr(backbone, "dtype", torch.bfloat16)
    gaps = [
        np.abs(a.token_logprobs - b.token_logprobs).mean()
        for a, b in zip(full, ensemble.score(QUESTIONS, ANSWERS))
    ]
    assert 0 < np.mean(gaps) < 0.1
    after = ensemble.fit(QUESTIONS, gradient_checkpointing=True, learning_rate=0.01).score(QUESTIONS, ANSWERS)
    assert sum(a.measures["log_likelihood"] - b.measures["log_likelihood"] for a, b in zip(after, full)) > 0


def test_settings_bound_what_training_holds(gpt2, monkeypatch):
    held, passes, read = [], [], trainer.forward

    def spy(backbone, stack, trees, *rest):
        passes.append(sum(tree.pending for tree in trees))
        read(backbone, stack, trees, *rest)

    monkeypatch.setattr(trainer, "forward", spy)
    hold = PrefixCache.hold
    monkeypatch.setattr(
        PrefixCache, "hold", lambda self, own: (held.append(sum(map(len, own))), hold(self, own))
    )
    rows = [{"context": f"Passage number {n}.", "prompt": "?", "answer": "a"} for n in range(120)]
    LoraEnsemble(gpt2, 2).fit(rows, epochs=1, validation=None, pass_tokens=90, window_tokens=300)
    assert 45 < max(passes) <= 90 and 150 < max(held) <= 300


def test_an_excerpt_is_placed_in_the_context_as_it_was_typed(gpt2):
    typed = LONG.replace(". ", ".\r\n")
    rows = [{"context": own, "prompt": "quokka?"} for own in (typed, typed.replace("\r", ""))]
    one, other = (slice(*p.excerpt) for p in random_ensemble(gpt2, 1).predict(rows, max_new_tokens=1))
    assert typed[one].replace("\r", "") == rows[1]["context"][other]


GROWTH = """
import sys
from tiny import peak_megabytes
from lora_ens import LoraEnsemble
ensemble, peaks = LoraEnsemble(sys.argv[1], 1), []
for size in (10, 20_000):
    row = {"context": "x" * size, "prompt": "?", "answer": "y"}
    ensemble.predict([row], max_new_tokens=2)
    ensemble.with_members(["seed-0"]).fit([row], epochs=1).predict([row], max_new_tokens=2)
    peaks.append(peak_megabytes())
print(int(peaks[1] - peaks[0]))
"""


def test_a_context_of_20000_tokens_takes_no_square_of_memory(tmp_path):
    """A mask of bytes alone would take 400 MB."""
    assert int(run_script(GROWTH, build_backbone(tmp_path, "llama", max_position_embeddings=2**15))) < 300


def test_bf16_arithmetic_runs_on_a_cpu_with_only_avx2(gpt2):
    script = """
import sys
from lora_ens import LoraEnsemble
ensemble = LoraEnsemble(sys.argv[1], 2).fit([{"prompt": "a", "answer": "b"}], epochs=40, learning_rate=0.02)
print(ensemble.backbone.precision, ensemble.predict(["a"])[0].answer)
"""
    only_avx2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ACCELERATE_MIXED_PRECISION": "bf16"}
    assert run_script(script, gpt2.name, **only_avx2).split() == ["bf16", "b"]


def test_several_processes_stay_off_apples_gpu(monkeypatch):
    made = Mock()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(distributed, "Accelerator", made)
    distributed.accelerator()
    assert made.call_args.kwargs["cpu"]
