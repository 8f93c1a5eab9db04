"""Runners-up, and the reranker that chooses among them and the members' answers."""

import json

import numpy as np
import pytest
import torch
from tiny import assert_same, build_backbone, peft_model, plain_logprobs, plain_tokens

from lora_ens import LoraEnsemble, Prediction
from lora_ens.data.spans import spans_of
from lora_ens.evaluation.grading import evaluate_examples
from lora_ens.evaluation.summary import tables
from lora_ens.inference.extractive.reranking import MEASURES, Reranker


def keyed(seed, count):
    """The answer stands beside the word that is asked for, which a tiny model hardly learns."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        keys, values = random.permutation(list("pqrstu"))[:3], random.permutation(list("12345"))[:3]
        context, asked = ", ".join(map(" ".join, zip(keys, values))) + ".", random.integers(3)
        rows.append({"context": context, "prompt": f"{keys[asked]}?", "answer": str(values[asked])})
    return rows


ROWS = keyed(2, 30)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    llama = build_backbone(tmp_path_factory.mktemp("digits"), "llama", merges=[("Ġ", n) for n in "12345"])
    options = {"epochs": 1, "learning_rate": 0.02, "unanswerable": 0}
    return LoraEnsemble(llama, 2).fit(keyed(0, 240), validation=keyed(1, 80), **options)


def test_an_answer_that_no_member_wrote_can_win(reader):
    found, voted = reader.predict(ROWS), reader.predict(ROWS, choose="vote")
    right = [p for p, row in zip(found, ROWS) if p.answer == row["answer"]]
    assert len(right) >= 27 > 18 >= sum(row["answer"] in p.samples for p, row in zip(voted, ROWS))
    assert all((p.measures["votes"] == 0) == (p.answer not in p.samples) for p in found)
    assert [p.samples for p in found] == [p.samples for p in voted]
    assert not any(p.runners_up for p in voted)


def test_runners_up_are_spans_that_begin_apart_whatever_runs_beside_them(reader):
    found = reader.predict(ROWS[:6])
    alone = [reader.predict([row], batch_tokens=1)[0] for row in ROWS[:6]]
    assert_same(found, alone)
    for p, twin, row in zip(found, alone, ROWS):
        assert_same(p.runners_up, twin.runners_up)
        assert all(spans_of(row["context"], own.answer) for own in p.runners_up)
        assert len({own.answer for own in p.runners_up} - set(p.samples)) == len(p.runners_up)


@torch.no_grad()
def test_a_runner_up_is_scored_as_in_peft_and_survives_json(reader, tmp_path):
    reader.save_pretrained(tmp_path)
    [p], model = reader.predict(ROWS[:1]), peft_model(reader.backbone, tmp_path / "seed-1")
    prompt = plain_tokens(reader.backbone, ROWS[0])[0]
    for own in Prediction.from_dict(json.loads(json.dumps(p.as_dict()))).runners_up or pytest.fail():
        expected = plain_logprobs(model, prompt, own.token_ids)
        np.testing.assert_allclose(own.token_logprobs[0], expected, atol=1e-3)


def test_a_reranked_ensemble_is_reported_beside_its_members(reader):
    found = list(tables(evaluate_examples(reader, reader.untrained(ROWS), "toy", {})))
    assert found[0].as_dict()["exact match"]["ensemble"]["value"] > 0.85


def test_a_reranker_learns_what_tells_one_prompts_answers_apart():
    """Right answers have the higher `support` within a prompt, and the lower one across prompts."""
    blank = dict.fromkeys(MEASURES, 0.0)
    easy = [(blank | {"support": own}, own > 0) for own in (0.0, 0.1, 0.2)]
    hard = [(blank | {"support": own}, False) for own in (0.8, 0.9)]
    reranker = Reranker.of_pairs([easy, hard, [(None, False)]] * 10)
    shares = np.exp(reranker.log_shares([blank, blank | {"support": 1.0}, None]))
    assert shares[1] > shares[0] > shares[2] == 0 and shares.sum() == pytest.approx(1)
