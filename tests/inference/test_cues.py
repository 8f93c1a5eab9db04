"""The cues, and the confidence that is learned from them."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ens.confidence.measures import Evidence
from lora_ens.data.example import Example
from lora_ens.data.matching import same_words
from lora_ens.evaluation import metrics
from lora_ens.inference.calibration import Calibration
from lora_ens.inference.extractive.cues import CUES, cues
from lora_ens.inference.extractive.passage import REACH, Passage
from lora_ens.inference.prediction import Prediction

STORY = "In 1843, J. Ada Hart built the red mill (now shut) and 2 barns. Ben sold the farm in 1901."
texts = st.lists(st.sampled_from(["the", "B", "c", "D.", "e,", "7", "who", "(", "é"]), max_size=14).map(
    " ".join
)


def written(answer, *drafts, context="", prompt=""):
    evidence = Evidence.of_one_member(np.log([0.5, 0.8]), np.array([1.0, 0.25]))
    own = [written(draft, context=context, prompt=prompt) for draft in drafts]
    return replace(
        Prediction.from_evidence(["a", "b"], [1, 2], False, evidence, answer, context, prompt), drafts=own
    )


@given(texts, texts)
def test_pull_equals_its_definition(context, prompt):
    passage = Passage(context, prompt)

    def pull(place, stem):
        return max(
            (
                math.exp(-passage.foreign[min(n, place) + 1 : max(n, place)].sum() / REACH)
                for n, other in enumerate(passage.stems)
                if other == stem and n != place and passage.sentences[n] == passage.sentences[place]
            ),
            default=0,
        )

    for place, own in enumerate(passage.pulls):
        assert own == pytest.approx(passage.weights @ [pull(place, stem) for stem in passage.wanted])


@given(texts | st.text(), texts | st.text(), st.integers(0, 30), st.integers(0, 9), st.text(max_size=3))
def test_any_text_has_finite_cues(context, prompt, start, size, other):
    answer = context[start : start + size]
    for own in cues(written(answer, answer, other), context, prompt):
        assert tuple(own) == CUES and np.isfinite(list(own.values())).all()


# Saved calibrators rely on these meanings.
@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("Who sold farm?", "Ben", {"absent": 0, "better_places": 0, "sentence_lag": 0, "enclosed": 1}),
        ("Who sold farm?", "Ben", {"pull": 2 / 2.2, "asked_after": math.log(3), "before_topic": 1}),
        (
            "Sold farm?",
            "1901",
            {"pull": 1, "clause_coverage": 1, "clause_rest": math.log(2), "before_stop": 1},
        ),
        ("Sold farm?", "1843", {"sentence_lag": 1, "sentence_coverage": 0, "better_places": math.log(3)}),
        ("Sold farm?", "1843", {"alike_in_sentence": math.log(2), "lead_over_alike": -1, "before_comma": 1}),
        ("Built mill?", "1843", {"pull": (math.exp(-1) + math.exp(-4 / 3)) / 2, "sentence_coverage": 1}),
        ("Who built it?", "Hart", {"cuts_name": 1, "after_foreign": 1, "enclosed": 0}),
        ("Which mill?", "red mill", {"holds_topic": 1, "content_echo": 0.5, "before_bracket": 1}),
        ("What?", "2 barns", {"after_conjunction": 1, "cuts_name": 0, "loose_start": 0}),
        ("When?", "in 190", {"absent": 1, "pull": 0, "loose_start": 1}),
    ],
)
def test_the_meaning_of_each_cue_of_the_text(prompt, answer, expected):
    [found] = cues(written(answer), STORY, prompt)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_the_ensemble_weighs_all_drafts_and_a_member_only_its_own():
    whole, *members = cues(written("Ada Hart", "Ada Hart", "Hart", "Ben", "Ben"), STORY, "Sold farm?")
    expected = {
        "first_probability": 0.5,
        "end_entropy": 0.25,
        "summed_entropy": 1.25,
        "drafts_likelihood": 0.4,
        "drafts_overlap": (1 + 2 / 3) / 4,
        "shorter_drafts": 0.25,
        "rival_lead": 1,
    }
    assert {name: whole[name] for name in expected} == pytest.approx(expected)
    assert {(own["drafts_overlap"], own["shorter_drafts"], own["rival_lead"]) for own in members} == {
        (1, 0, 0)
    }


def test_only_the_excerpt_that_was_read_counts():
    [found] = cues(replace(written("1901"), excerpt=(0, 40)), STORY, "When?")
    assert found["absent"]


def test_confidence_learns_what_only_a_cue_tells():
    """The answer is cut short unless a full stop follows it."""
    random = np.random.default_rng(0)
    whole = random.random(240) < 0.5
    examples = [
        Example(
            "key?", ("x" if stops == (random.random() < 0.9) else "x y",), f"key x{'.' if stops else ' y'}"
        )
        for stops in whole
    ]
    predictions = [written("x", "x", context=own.context, prompt=own.prompt) for own in examples]
    calibration = Calibration.fit(predictions[:120], examples[:120], same_words, {})
    trusted = list(map(calibration.apply, predictions[120:], examples[120:]))
    assert metrics.auroc([p.confidence for p in trusted], whole[120:]) == 1
    assert [p.drafts[0].confidence for p in trusted] == pytest.approx([p.confidence for p in trusted])
    assert 0 < calibration.apply(written("x", "x"), Example("No context?")).confidence < 1
