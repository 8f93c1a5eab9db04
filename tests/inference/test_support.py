"""Measures of an answer's place in its context, and the choice among drafts that is learned from them."""

import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import random_ensemble

from lora_ens import LoraEnsemble
from lora_ens.inference import generation
from lora_ens.inference.decoding import decode
from lora_ens.inference.extractive import passage

STORY = "Ada built the mill in 1843. Ben sold the farm in 1901."
words = st.lists(st.sampled_from(["a", "B", "c", "d.", "e"]), max_size=12).map(" ".join)


def plain_support(context, prompt, answer):
    spots = [
        (word, number)
        for number, part in enumerate(context.lower().split(". "))
        for word in re.findall(r"\w+", part)
    ]
    places = [n + passage.SUPPORT_REACH * sentence for n, (_, sentence) in enumerate(spots)]
    text, wanted = [word for word, _ in spots], re.findall(r"\w+", answer.lower())

    def pull(first, last):
        return sum(
            max(
                [
                    math.exp(
                        -max(places[first] - places[n], places[n] - places[last]) / passage.SUPPORT_REACH
                    )
                    for n, other in enumerate(text)
                    if other == word and not first <= n <= last
                ],
                default=0,
            )
            / text.count(word)
            for word in set(re.findall(r"\w+", prompt.lower())) & set(text)
        )

    own = [
        pull(n, n + len(wanted) - 1)
        for n in range(len(text))
        if wanted and text[n : n + len(wanted)] == wanted
    ]
    best = max((pull(n, n) for n in range(len(text))), default=0)
    return min(1, max(own) / best) if own and best else 0


@given(words, words, words.map(lambda text: text[:3]))
def test_support_equals_its_definition(context, prompt, answer):
    assert passage.support(context, prompt, answer) == pytest.approx(plain_support(context, prompt, answer))


def test_an_answer_beside_the_prompts_words_has_more_support():
    near, far, absent = (
        passage.support(STORY, "When was the FARM sold?", year) for year in ("1901", "1843", "190")
    )
    assert near > 2 * far > absent == 0
    assert passage.echo("Who sold the farm?", "the Farm house") == pytest.approx(2 / 3)


def test_predictions_and_scores_carry_the_measures(gpt2):
    [p] = random_ensemble(gpt2).score([{"context": STORY, "prompt": "Who sold it?"}], ["Ben"])
    assert p.measures["support"] == passage.support(STORY, "Who sold it?", "Ben") > 0.9
    assert p.measures["length"] == pytest.approx(math.log(len(p.tokens)))


def scripted(backbone, drafts, temperature, read, members):
    """Of three members, the first two answer x and the last y."""
    decode(backbone, drafts, temperature, read, None)
    for number, draft in enumerate(drafts):
        tokens = [
            *backbone.tokenizer.encode(" y" if number % 3 == 2 else " x"),
            backbone.tokenizer.eos_token_id,
        ]
        draft.steps = [(token, -0.5, 1.0) for token in tokens]


def riddles(count, by_nearness):
    """The word beside "key" is the answer nine times in ten; or else x is, wherever it stands."""
    random, rows = np.random.default_rng(count), []
    for number in range(count):
        near, far = random.permutation(["x", "y"])
        likely, unlikely = (near, far) if by_nearness else ("x", "y")
        answer = likely if random.random() < 0.9 else unlikely
        rows.append({"context": f"{far} {number}. key {near}", "prompt": "key?", "answer": str(answer)})
    return rows


@pytest.fixture
def voters(gpt2, monkeypatch):
    monkeypatch.setattr(generation, "decode", scripted)
    return random_ensemble(gpt2, activated=True)


def test_a_reranker_overrules_the_vote_and_lapses_with_the_calibration(voters, tmp_path):
    asked, short = [{"context": "x 0. key y", "prompt": "key?"}], {"max_new_tokens": 3}
    voters.calibrate(riddles(120, True), **short).save_pretrained(tmp_path)
    loaded = LoraEnsemble.from_pretrained(tmp_path, backbone=voters.backbone)
    [learned], [voted] = loaded.predict(asked, **short), loaded.predict(asked, choose="vote", **short)
    assert (learned.answer, learned.measures["votes"]) == (
        "y",
        pytest.approx(1 / 3),
    ) and learned.confidence > 0.6
    assert (voted.answer, voted.confidence) == ("x", None)

    loaded.calibrate(riddles(200, True), max_error=0.3, **short)
    assert [(p.answer, p.abstain is None) for p in loaded.predict(asked, **short)] == [("y", False)]
    loaded._roster = random_ensemble(voters.backbone, activated=True, size=0.2)._roster
    assert loaded.predict(asked, **short)[0].answer == "x"
    assert loaded.why_no_confidence() == "It was calibrated before a change of members."


def test_a_threshold_is_tested_on_rows_that_the_reranker_did_not_see(voters):
    rows = riddles(200, True)
    voters.calibrate(rows, max_new_tokens=3).calibrate(rows, max_error=0.3, max_new_tokens=3)
    calibration = voters._manifest.calibration
    assert calibration.reranker and calibration.examples + voters.threshold.examples == 200


def test_many_questions_on_one_context_are_one_win_for_the_reranker(voters):
    rows = [row | {"prompt": f"key{'?' * n}"} for row in riddles(6, True) for n in range(1, 21)]
    assert voters.calibrate(rows, max_new_tokens=3)._manifest.calibration.reranker is None


@pytest.mark.parametrize(("by_nearness", "choose"), [(False, None), (True, "vote")])
def test_the_vote_stays_if_it_is_not_beaten_or_is_asked_for(voters, by_nearness, choose):
    voters.calibrate(riddles(120, by_nearness), choose=choose, max_new_tokens=3)
    predictions = voters.predict(riddles(9, True), max_new_tokens=3)
    assert all(p.answer == "x" and p.confidence is not None for p in predictions)
