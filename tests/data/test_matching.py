"""Which answers are the same, in votes and in metrics."""

import numpy as np
import pytest

from lora_ens import LoraEnsError, Prediction
from lora_ens.answer_metrics import AnswerMetrics
from lora_ens.confidence.measures import Evidence
from lora_ens.data.matching import matcher
from lora_ens.inference.voting import rank


@pytest.mark.parametrize(
    ("match", "one", "other", "same"),
    [
        ("exact", " 7\n", "7", True),
        ("exact", "-3.5", "35", False),
        ("exact", "a", "", False),
        ("exact", "a", "A", False),
        ("squad", "The Mill.", "mill", True),
        ("numeric", "0.50", ".5", True),
        ("numeric", "-3.5", "35", False),
        ("numeric", "12345678901234567891", "12345678901234567890", False),
        ("numeric", "sNaN", "1", False),
        ("numeric", "Rome", "Rome", True),
        (0.6, "old mill", "the old red mill", True),
        (0.9, "old mill", "the old red mill", False),
    ],
)
def test_rules(match, one, other, same):
    assert matcher(match)(one, other) is same


@pytest.mark.parametrize("match", ["fuzzy", 0, 1.5, None])
def test_an_unknown_rule_is_refused(match):
    with pytest.raises(LoraEnsError, match="match is"):
        matcher(match)


def draft(text, ids, logprob=-1.0):
    evidence = Evidence.of_one_member(np.array([logprob]), np.zeros(1))
    return Prediction.from_evidence([text], ids, False, evidence, text)


def test_token_sequences_with_the_same_text_vote_together():
    drafts = [draft("x", [1], -0.1)] * 2 + [draft("ab", [2, 3]), draft("ab", [4]), draft("ab", [4])]
    winner = rank(drafts, matcher("exact"), None)[0]
    assert (winner.draft.token_ids, winner.votes) == ([4], 0.6)


def test_ties_go_to_the_surer_writers_or_at_seeded_random():
    drafts, same = [draft("x", [1], -2), draft("y", [2], -1)], matcher("exact")
    assert rank(drafts, same, None)[0].draft.answer == "y"
    winners = [rank(drafts, same, np.random.default_rng(seed))[0].draft.answer for seed in range(200)]
    assert 70 < winners.count("x") < 130


def test_metrics_take_the_best_gold_answer():
    scores = AnswerMetrics(keep_in_memory=True).compute(
        predictions=["the Denver Broncos", "red mill", "no"],
        references=[["Broncos", "Denver Broncos."], ["old mill", "mill"], ["yes"]],
        match="squad",
    )
    assert scores == pytest.approx({"exact_match": 1 / 3, "f1": (1 + 2 / 3 + 0) / 3})


@pytest.mark.parametrize("references", [["ab", ["c", "d"]], [["c", "ab"], "d"]])
def test_references_may_mix_strings_and_lists(references):
    assert AnswerMetrics().compute(predictions=["ab", "d"], references=references)["exact_match"] == 1
