"""Ways of doing less, each beside doing it all."""

from itertools import product

import numpy as np
import pytest
import torch
from tiny import (
    QUESTIONS,
    assert_same,
    cpu_only,
    labelled,
    peft_model,
    plain_logprobs,
    plain_tokens,
    random_ensemble,
)

from lora_ens import LoraEnsemble
from lora_ens.engine.attention.kv_cache import KVCache
from lora_ens.engine.backbone import Backbone
from lora_ens.evaluation.grading import evaluate_examples
from lora_ens.evaluation.summary import tables
from lora_ens.inference import adaptive, runner

CHOICES = ["".join(own) + " item" for own in product("abcd", "efgh", "ijkl")]


@pytest.fixture(scope="module")
def chooser(llama):
    rows = [{"prompt": f"{own[:3]} {n}", "answer": own} for own in CHOICES for n in range(5)]
    return LoraEnsemble(llama, 2).fit(rows, choices=CHOICES, epochs=3, learning_rate=0.02, validation=None)


@pytest.fixture
def tokens_read(monkeypatch):
    read, states = [], Backbone.states
    monkeypatch.setattr(Backbone, "states", lambda *own: read.append(len(own[1])) or states(*own))
    return read


@pytest.mark.parametrize("batch_tokens", [None, 70, 30], ids=["roomy", "cache fills", "members in groups"])
def test_pruned_choices_are_within_a_hundredth_of_exact(chooser, batch_tokens, tokens_read):
    prompts = ["aei 7", "dhl 8", "bg 9", "what?", "c"]
    exact, all_tokens = chooser.predict(prompts, prune=False), sum(tokens_read)
    pruned = chooser.predict(prompts, batch_tokens=batch_tokens)
    assert_same(pruned, exact)
    for ours, theirs in zip(pruned, exact):
        for one, other in zip([ours, *ours.drafts], [theirs, *theirs.drafts]):
            assert one.choices == pytest.approx(other.choices, abs=0.01)
            assert sum(one.choices.values()) == pytest.approx(1)
    assert batch_tokens or sum(tokens_read) - all_tokens < all_tokens / 3


@pytest.mark.parametrize("settings", [{"max_new_tokens": 1}, {"choices": ["a", "b", "c"]}])
def test_a_prompt_gets_three_members_answer_or_if_in_doubt_that_of_all(gpt2, settings, monkeypatch):
    monkeypatch.setattr(adaptive, "HOPELESS", 0)
    ensemble = random_ensemble(gpt2, 6, activated=True, size=0.05)
    rows = [row | {"prompt": row["prompt"] + "?" * n} for row in QUESTIONS for n in range(3)]
    few, every = (ensemble.with_members(ensemble.members[:n]).predict(rows, **settings) for n in (3, 6))
    expected = [one if len(set(one.samples)) == 1 else other for one, other in zip(few, every)]
    assert {len(p.samples) for p in expected} == {3, 6}
    assert_same(ensemble.predict(rows, adaptive=True, **settings), expected)


def test_hopeless_answers_get_no_more_members(gpt2):
    ensemble = random_ensemble(gpt2, 6, size=0.3)
    found = ensemble.predict(QUESTIONS, adaptive=True, max_new_tokens=8)
    assert all(len(set(p.samples)) == len(p.samples) == 3 for p in found)


def test_a_fast_ensemble_is_adaptive_calibrated_and_evaluated_so(llama, tmp_path):
    made, settings = random_ensemble(llama.name, 6, preset="fast"), {"choices": ["y", "n"]}
    made.calibrate(labelled(0, 60), **settings).save_pretrained(tmp_path)
    ensemble = LoraEnsemble.from_pretrained(tmp_path)
    found = ensemble.predict(examples := ensemble.untrained(labelled(200, 240)), **settings)
    assert {len(p.samples) for p in found} == {3, 6}
    assert all(own.confidence is not None for p in found for own in (p, *p.drafts))
    assert "adaptive" in ensemble.why_no_confidence(adaptive=False, **settings)
    assert next(tables(evaluate_examples(ensemble, examples, "toy", settings))).as_dict()["exact match"][
        "single"
    ]


@torch.no_grad()
def test_members_that_leave_the_prompt_to_the_backbone_equal_peft(backbone, tmp_path, tokens_read):
    ensemble = LoraEnsemble(backbone, 2, read_prompt_once=True).fit(QUESTIONS, learning_rate=0.02)
    ensemble.save_pretrained(tmp_path)
    model, row = peft_model(backbone, tmp_path / "seed-1"), QUESTIONS[3] | {"prompt": "Answer: 3 + 4? "}
    tokens_read.clear()
    [p], (prompt, answer) = ensemble.score([row], ["7"]), plain_tokens(backbone, row)
    np.testing.assert_allclose(p.token_logprobs[1], plain_logprobs(model, prompt, answer), atol=1e-3)
    assert sum(tokens_read[:2]) < 1.5 * len(prompt)


@cpu_only("a GPU's batch holds all these prompts")
def test_many_members_take_smaller_batches_and_answer_alike(gpt2, monkeypatch):
    ensemble, held, place = random_ensemble(gpt2, 40, activated=True), [], KVCache._place
    monkeypatch.setattr(
        KVCache, "_place", lambda own, *rest: (place(own, *rest), held.append(own.touched))[0]
    )
    ours, small = ensemble.predict(QUESTIONS, max_new_tokens=2), max(held)
    monkeypatch.setattr(runner, "LEAST_SHARE", 1)
    assert_same(ours, ensemble.predict(QUESTIONS, max_new_tokens=2))
    assert small < 0.8 * max(held)
