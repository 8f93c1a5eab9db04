"""Tiny random models, and the plain PEFT twin that the engine is compared with."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import uvicorn
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from lora_ens import LoraEnsemble
from lora_ens.cli.loading import Loading
from lora_ens.data.examples import read_examples
from lora_ens.engine.attention.paged import PagedBackend
from lora_ens.engine.frozen import block_of
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.server.app import create_app
from lora_ens.settings import TrainSettings
from lora_ens.training.schedule import Step
from lora_ens.training.trainer import Trainer

END = "<|endoftext|>"
MERGES = [("A", "n"), ("An", "s"), ("w", "e"), ("we", "r"), ("Ans", "wer"), ("Ġ", "7"), ("a", "b")]
PASSAGES = ["The river runs north past the old mill.", "Ada wrote the first program in 1843, in London."]
QUESTIONS = [
    {"context": PASSAGES[0], "prompt": "Which way does it run?", "answer": "north"},
    {"context": PASSAGES[1], "prompt": "Who wrote it?", "answer": "Ada"},
    {"context": PASSAGES[0], "prompt": "Which building?", "answer": "the old mill"},
    {"prompt": "3 + 4?", "answer": "7"},
    {"context": PASSAGES[1], "prompt": "When?", "answer": "1843"},
    {"context": PASSAGES[1], "prompt": "Where?", "answer": "London"},
    {"prompt": "3 + 40?", "answer": "43"},
]
ANSWERS = [row["answer"] for row in QUESTIONS]


def build_backbone(folder, kind="gpt2", seed=0, merges=MERGES, **changes):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), END]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END).save_pretrained(folder)
    end = len(pieces) - 1
    shape = {"vocab_size": end + 1, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "bos_token_id": end,
        "eos_token_id": end,
    }
    if kind != "gpt2":
        shape |= {"intermediate_size": 48} | ({} if kind == "gpt_neox" else {"num_key_value_heads": 2})
    config = AutoConfig.for_model(kind, **shape | changes)
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def build_encoder(folder, kind="bert", seed=0):
    """It reads letter by letter."""
    if kind in ("gpt2", "llama"):
        return build_backbone(folder, kind, seed, num_hidden_layers=3)
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz0123456789"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
    shape |= {"vocab_size": len(pieces), "max_position_embeddings": 66, "pad_token_id": 1}
    torch.manual_seed(seed)
    AutoModel.from_config(AutoConfig.for_model(kind, **shape, initializer_range=0.1)).save_pretrained(folder)
    return str(folder)


def messages(seed, count, noise=0.0):
    """Texts and labels. Each class has its own letters, and `noise` is the share of random labels."""
    random, letters = np.random.default_rng(seed), {"low": "abcd", "mid": "efgh", "top": "ijkl"}
    true = random.choice(list(letters), count)
    texts = [" ".join("".join(own) for own in random.choice(list(letters[k] + "mn"), (4, 3))) for k in true]
    return texts, np.where(random.random(count) < noise, random.choice(list(letters), count), true).tolist()


def random_ensemble(backbone, members=3, *, activated=False, size=0.1, **settings):
    """An ensemble whose B is not zero: a fresh one would equal the bare backbone and prove nothing."""
    ensemble = LoraEnsemble(backbone, members, **settings)
    roster = ensemble._roster
    if activated:
        roster = roster.activated(encoder_for(roster, ensemble._manifest).marker)
    randomised, shared = [], ensemble._manifest.adapter.shared(roster.backbone.depth)
    for member in roster.members:
        generator = torch.Generator().manual_seed(int(member.name.removeprefix("seed-")))
        weights = {
            n: (a, torch.randn(b.shape, generator=generator) * size) for n, (a, b) in member.weights.items()
        }
        first = randomised[0].weights if randomised else weights
        weights |= {n: own for n, own in first.items() if block_of(n) < shared}
        randomised.append(replace(member, weights=weights))
    ensemble._roster = roster.updated(randomised)
    return ensemble


def peft_model(backbone, folder, **options):
    eager = {"attn_implementation": "eager"} if backbone.attention.softcap else {}  # SDPA ignores the cap
    model = AutoModelForCausalLM.from_pretrained(backbone.name, dtype=torch.float32, **eager)
    return PeftModel.from_pretrained(model, folder, **options).eval()


@cache
def plain_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


def plain_tokens(backbone, row):
    """The prompt's and the answer's tokens, built as the docs tell a user of plain PEFT to."""
    tokenizer = plain_tokenizer(backbone.name)
    context = row["context"] + "\n" if row.get("context") else ""
    pieces = [context, "Question:", f" {row['prompt']}\nAnswer:", f" {row.get('answer')}"]
    *prompt, answer = (
        tokenizer.encode(p, add_special_tokens=False, split_special_tokens=True) for p in pieces
    )
    return [token for piece in prompt for token in piece], [*answer, tokenizer.eos_token_id]


def plain_distributions(model, prompt, answer, **options):
    """[tokens, vocabulary] log-probabilities from one uncached pass."""
    output = model(input_ids=torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer), **options)
    return output.logits[0].log_softmax(-1)


def plain_logprobs(model, prompt, answer, **options):
    return plain_distributions(model, prompt, answer, **options)[range(len(answer)), answer]


def weights(ensemble, name):
    member = ensemble._roster.members[ensemble.members.index(name)]
    return torch.cat([tensor.flatten() for _, pair in sorted(member.weights.items()) for tensor in pair])


def assert_same(ours, theirs, atol=1e-4):
    assert len(ours) == len(theirs) > 0
    for one, other in zip(ours, theirs):
        assert (one.answer, one.samples, one.token_ids) == (other.answer, other.samples, other.token_ids)
        np.testing.assert_allclose(one.token_logprobs, other.token_logprobs, atol=atol)


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_squad(folder):
    """Files in the official layout. Answers are "y" or "n" at random, so some guesses are right."""
    random = np.random.default_rng(0)

    def paragraph(name):
        answers = [[{"text": "y" if random.random() < 0.6 else "n"}] for _ in range(6)]
        qas = [{"question": f"<b>{n}</b> of {name}?", "answers": own} for n, own in enumerate(answers)]
        return {"context": f"Passage {name}.", "qas": qas}

    folder.mkdir(exist_ok=True)
    for split in ("train", "dev"):
        titles = [f"{split[0]}{n}" for n in range(10)]
        data = [
            {"title": title, "paragraphs": [paragraph(f"{title}-{n}") for n in range(4)]} for title in titles
        ]
        (folder / f"{split}-v1.1.json").write_text(json.dumps({"data": data}))
    return str(folder)


def labelled(start, end):
    """Prompts that begin with "a" are answered "y"; for those with "b" it is a toss-up."""
    toss = np.random.default_rng(start).random(end - start) < 0.5
    return [
        {"prompt": f"{'ab'[n % 2]} {n}", "answer": "n" if n % 2 and tails else "y"}
        for n, tails in zip(range(start, end), toss)
    ]


both_kinds = pytest.mark.parametrize("activated", [False, True], ids=["ordinary", "activated"])


def cpu_only(reason):
    return pytest.mark.skipif(torch.cuda.is_available(), reason=reason)


@contextmanager
def same_bits():
    """A GPU otherwise adds gradients up in any order."""
    with ExitStack() as undo:
        if torch.cuda.is_available():
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        yield


def use_paging(backbone, paged, monkeypatch):
    """The attention backend that a GPU takes, on any device."""
    if paged:
        monkeypatch.setattr(backbone, "attention", PagedBackend(backbone.device, backbone.attention.softcap))


@torch.no_grad()
def check_against_peft(backbone, ensemble, folder, rows=None):
    ensemble.save_pretrained(folder)
    scored = ensemble.score(QUESTIONS[:rows], ANSWERS[:rows])
    written = ensemble.predict(QUESTIONS[:rows], max_new_tokens=5)
    tokens = [plain_tokens(backbone, row) for row in QUESTIONS]
    assert min(np.ptp(p.token_logprobs, axis=0).max() for p in scored) > 0.02
    for member, name in enumerate(ensemble.members):
        model = peft_model(backbone, folder / name)
        for (prompt, answer), given, own in zip(tokens, scored, written):
            np.testing.assert_allclose(
                given.token_logprobs[member], plain_logprobs(model, prompt, answer), atol=1e-3
            )
            expected = plain_logprobs(model, prompt, own.token_ids)
            np.testing.assert_allclose(own.token_logprobs[member], expected, atol=1e-3)
            draft = own.drafts[member]
            uncached = plain_distributions(model, prompt, draft.token_ids).max(dim=1)
            assert uncached.indices.tolist() == draft.token_ids
            np.testing.assert_allclose(draft.token_logprobs[0], uncached.values, atol=1e-3)


def check_gradients(backbone, ensemble, tmp_path, pass_tokens=None):
    ensemble.save_pretrained(tmp_path)
    encoder = encoder_for(ensemble._roster, ensemble._manifest)
    prompts = encoder.prompts(read_examples(QUESTIONS, labelled=True))
    settings = TrainSettings(pass_tokens=pass_tokens)
    trainer = Trainer(backbone, ensemble._roster.members, prompts, encoder.answers(ANSWERS), settings)
    batches = [[0, 2, 3], [1, 4, 5, 0], [6, 3, 3]]
    losses = trainer.backward(Step([prompt.frozen for prompt in prompts], batches), 0)

    tokens = [plain_tokens(backbone, row) for row in QUESTIONS]
    for member, batch in enumerate(batches):
        model = peft_model(backbone, tmp_path / f"seed-{member}", is_trainable=True)
        loss = -torch.cat([plain_logprobs(model, *tokens[index]) for index in batch]).mean()
        loss.backward()
        assert losses[member].item() == pytest.approx(loss.item(), abs=1e-4)
        for name, factors in trainer.stack.factors.items():
            theirs = model.base_model.model.get_submodule(name)
            assert factors.a.grad[member].abs().max() > 0
            torch.testing.assert_close(
                factors.a.grad[member].cpu(), theirs.lora_A.default.weight.grad, atol=1e-4, rtol=1e-3
            )
            torch.testing.assert_close(
                factors.b.grad[member].T.cpu(), theirs.lora_B.default.weight.grad, atol=1e-4, rtol=1e-3
            )


def run_script(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def peak_megabytes():
    """Of this process alone. `getrusage` would count its parent's, from before the exec."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


@contextmanager
def serving(paths, key=None, max_queue=1024, settings=None):
    app = create_app(
        paths,
        Loading().any_kind,
        {"max_new_tokens": 4} if settings is None else settings,
        key,
        "127.0.0.1",
        10_000,
        max_queue,
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as thread,
        ExitStack() as stop,
    ):
        stop.callback(setattr, server, "should_exit", True)
        thread.submit(server.run, [listener])
        yield stop.enter_context(
            httpx.Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False, timeout=60
            )
        )


def orders(seed, count):
    """The prompt tells the field k, and says nothing of t. Seeds 0 and 1 share no prompt."""
    random = np.random.default_rng(seed)
    pairs = zip(random.choice(["a", "b"], count), random.choice(["p", "q"], count).tolist())
    return [
        {
            "prompt": f"{random.integers(50, 500) * 2 + seed} {own}",
            "answer": {"t": coin, "k": "y" if own == "a" else "n"},
        }
        for own, coin in pairs
    ]
