"""Members read the tokens that the whole text has, whatever the tokenizer and the template."""

from datetime import datetime

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import (
    ANSWERS,
    QUESTIONS,
    both_kinds,
    build_backbone,
    peft_model,
    plain_logprobs,
    random_ensemble,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer
from transformers.utils import chat_template_utils

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.engine.backbone import Backbone


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Llama 2's kind of tokenizer: it puts a space before any text, and falls back on bytes."""
    merges = [("▁", "Q"), ("▁", "W"), ("▁", "n"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "A")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *map(chr, range(33, 127))]
    vocabulary = {piece: n for n, piece in enumerate([*pieces, *map("".join, merges)])}
    folder = tmp_path_factory.mktemp("sentencepiece")
    build_backbone(folder, "llama", vocab_size=len(vocabulary), bos_token_id=1, eos_token_id=2)
    LlamaTokenizer(vocabulary, merges, add_bos_token=True).save_pretrained(folder)
    return Backbone(folder)


@torch.no_grad()
def check_whole_texts(ensemble, folder, rows, encode):
    """`encode(row, answer)` tokenises the text as one piece."""
    ensemble.save_pretrained(folder)
    model, end = peft_model(ensemble.backbone, folder / "seed-0"), ensemble.backbone.tokenizer.eos_token_id
    for row, p in zip(rows, ensemble.score(rows, ANSWERS[: len(rows)]), strict=True):
        size, whole = len(encode(row, "")), encode(row, row["answer"])
        assert (p.token_ids, p.answer) == ([*whole[size:], end], row["answer"])
        expected = plain_logprobs(model, whole[:size], p.token_ids)
        np.testing.assert_allclose(p.token_logprobs[0], expected, atol=1e-3)


@both_kinds
def test_a_sentencepiece_tokenizer_equals_peft_on_the_whole_text(sentencepiece, activated, tmp_path):
    def encode(row, answer):
        text = f"{row.get('context', '')}\nQuestion: {row['prompt']}\nAnswer: {answer}"
        return sentencepiece.tokenizer.encode(text.strip())

    ensemble = random_ensemble(sentencepiece, 1, activated=activated)
    check_whole_texts(ensemble, tmp_path, QUESTIONS[:3] if activated else QUESTIONS, encode)


@pytest.fixture(scope="module")
def instruct():
    return Backbone("HuggingFaceTB/SmolLM2-135M-Instruct")


def chat(tokenizer, text):
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)


@both_kinds
def test_a_real_chat_template_equals_peft(instruct, activated, tmp_path):
    def encode(row, answer):
        text = f"{row.get('context', '')}\nQuestion: {row['prompt']}".strip()
        return instruct.tokenizer.encode(chat(instruct.tokenizer, text) + answer)

    ensemble = random_ensemble(instruct, 1, activated=activated, size=0.02)
    check_whole_texts(ensemble, tmp_path, QUESTIONS[:4], encode)


def adapter_from_elsewhere(backbone, folder, **options):
    config = LoraConfig(
        target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights="gaussian", **options
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(backbone.name), config)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


@torch.no_grad()
def test_someones_chat_adapter_reads_special_tokens_as_peft_does(instruct, tmp_path):
    adapter, tokenizer = adapter_from_elsewhere(instruct, tmp_path / "a"), instruct.tokenizer
    prompt = chat(tokenizer, "Is it so?")
    [p] = LoraEnsemble.from_pretrained(tmp_path, backbone=instruct).score([prompt], ["Yes"])
    expected = plain_logprobs(peft_model(instruct, adapter), tokenizer.encode(prompt), p.token_ids)
    np.testing.assert_allclose(p.token_logprobs[0], expected, atol=1e-3)


def test_an_adapter_with_a_tokenizer_of_its_own_is_refused(llama, tmp_path):
    adapter, tokenizer = (
        adapter_from_elsewhere(llama, tmp_path / "a"),
        AutoTokenizer.from_pretrained(llama.name),
    )
    tokenizer.save_pretrained(adapter)
    assert LoraEnsemble.from_pretrained(tmp_path).members == ["a"]
    tokenizer.add_tokens(["<mine>"])
    tokenizer.save_pretrained(adapter)
    with pytest.raises(LoraEnsError, match="tokenizer that differs"):
        LoraEnsemble.from_pretrained(tmp_path)


def test_an_adapters_revision_of_its_backbone_is_loaded(llama, tmp_path, monkeypatch):
    adapter_from_elsewhere(llama, tmp_path / "a", revision="step-7")
    revisions, load = [], AutoModelForCausalLM.from_pretrained

    def spy(name, **options):
        revisions.append(options.get("revision"))
        return load(name, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", spy)
    LoraEnsemble.from_pretrained(tmp_path).save_pretrained(tmp_path / "ours")
    LoraEnsemble.from_pretrained(tmp_path / "ours")
    assert revisions == ["step-7", "step-7"]


def test_a_template_that_writes_the_date_resumes_on_another_day(tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(name := build_backbone(tmp_path / "backbone", "llama"))
    tokenizer.chat_template = "{{ strftime_now('%d %b') }}\n{{ messages[0].content }}\nbot\n"
    tokenizer.save_pretrained(name)
    likelihoods = []
    for day in (1, 2):
        clock = type("Clock", (), {"now": lambda day=day: datetime(2030, 1, day)})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        ensemble = LoraEnsemble(name, 1).fit(QUESTIONS, checkpoint=tmp_path / "checkpoint")
        likelihoods.append(ensemble.score(["a"], ["b"])[0].likelihood)
    assert likelihoods[0] == likelihoods[1]
