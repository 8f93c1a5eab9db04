"""Abstention, fixed choices and selection."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from tiny import QUESTIONS, labelled, random_ensemble

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.confidence.abstention import Outcomes, TargetOutOfReach, lowest_safe_score

CHOICES = ["north", "no", "7", "the old mill"]


@pytest.mark.parametrize("power", [0.5, 1, 2], ids=["too-modest", "calibrated", "too-sure"])
@pytest.mark.parametrize("max_error", [0.05, 0.3])
def test_the_promise_fails_no_more_often_than_it_states(power, max_error):
    random, failures, found = np.random.default_rng(0), 0, 0
    for _ in range(300):
        scores = random.random(1500)
        right = (random.random(1500) < scores**power).astype(float)
        value = lowest_safe_score(Outcomes(scores, right, np.arange(1500)), max_error, 0.9)
        if value is not None:
            found += 1
            failures += 1 - (1 - value ** (power + 1)) / (power + 1) / (1 - value) > max_error
    assert failures <= 40 and (found > 280 or max_error < 0.3)


@given(st.lists(st.tuples(st.sampled_from([0, 0.2, 0.7, 0.9, 1]), st.booleans()), min_size=1), st.randoms())
def test_the_threshold_ignores_row_order_and_holds_on_its_own_rows(rows, random):
    scores, right = np.array(rows, float).T
    value = lowest_safe_score(Outcomes(scores, right, np.arange(len(rows))), 0.6, 0.8)
    random.shuffle(rows)
    assert value == lowest_safe_score(Outcomes(*np.array(rows, float).T, np.arange(len(rows))), 0.6, 0.8)
    assert value is None or (value > 0 and 1 - right[scores >= value].mean() <= 0.6)


def test_the_threshold_stops_where_errors_begin():
    scores = np.linspace(1, 0.001, 1000)
    outcomes = Outcomes(scores, (scores > 0.5).astype(float), np.arange(1000))
    assert 0.45 < lowest_safe_score(outcomes, 0.1, 0.9) < 0.5


def test_abstention_is_saved_and_belongs_to_one_ensemble(trained, llama, tmp_path):
    ensemble, new = LoraEnsemble.from_pretrained(trained, backbone=llama), labelled(2000, 2200)
    assert ensemble.predict(new[:1])[0].abstain is None
    ensemble.calibrate(labelled(1000, 1400), max_error=0.15).save_pretrained(tmp_path)
    assert ensemble.threshold.score == "confidence"
    loaded = LoraEnsemble.from_pretrained(tmp_path, backbone=llama)
    accepted = [p.answer == row["answer"] for p, row in zip(loaded.predict(new), new) if p.abstain is False]
    assert 60 < len(accepted) < 200 and np.mean(accepted) > 0.8
    sure, tossed = np.reshape([p.abstain for p in loaded.predict(new)], (-1, 2)).mean(axis=0)
    assert sure < 0.1 and tossed > 0.4
    assert loaded.predict(new[:1], max_new_tokens=1)[0].abstain is True
    assert loaded.predict(new[:1], temperature=1)[0].abstain is None
    assert loaded.with_members(["seed-0"]).predict(new[:1])[0].abstain is None
    with pytest.raises(TargetOutOfReach, match="even with none wrong, it takes 230"):
        loaded.calibrate(labelled(1000, 1100), max_error=0.01)
    assert loaded.threshold == ensemble.threshold
    assert loaded.fit(QUESTIONS, epochs=1).threshold is None


def test_rows_that_members_or_the_calibrator_saw_prove_nothing(trained, llama):
    ensemble = LoraEnsemble.from_pretrained(trained, backbone=llama)
    threshold = ensemble.calibrate(labelled(0, 400) * 2, max_error=0.45).threshold
    assert (threshold.examples, threshold.score) == (80, "likelihood")
    with pytest.raises(LoraEnsError, match="trained on all"):
        ensemble.fit(QUESTIONS, epochs=1).calibrate(QUESTIONS)


@pytest.mark.parametrize("batch_tokens", [1, 4096])
@pytest.mark.parametrize("activated", [False, True])
def test_choices_equal_scoring_each_alone(backbone, activated, batch_tokens):
    ensemble = random_ensemble(backbone, activated=activated)
    for row, p in zip(QUESTIONS, ensemble.predict(QUESTIONS, choices=CHOICES, batch_tokens=batch_tokens)):
        alone = [ensemble.score([row], [choice])[0] for choice in CHOICES]
        by_member = softmax([own.token_logprobs.sum(axis=1) for own in alone], axis=0)
        assert list(p.choices.values()) == pytest.approx(by_member.mean(axis=1), abs=1e-4)
        assert p.samples == [CHOICES[n] for n in by_member.argmax(axis=0)] and p.answer == max(
            p.choices, key=p.choices.get
        )
        assert p.measures["epkl"] == pytest.approx(alone[CHOICES.index(p.answer)].measures["epkl"], abs=1e-4)


def test_choices_given_in_training_are_kept(llama, tmp_path):
    ensemble = LoraEnsemble(llama, 2).fit(labelled(0, 400), choices=["y", "n"], epochs=1, learning_rate=0.01)
    ensemble.save_pretrained(tmp_path)
    loaded = LoraEnsemble.from_pretrained(tmp_path, backbone=llama)
    [fixed], [free] = loaded.predict(["a 1"]), loaded.predict(["a 1"], choices=[])
    assert set(fixed.choices) == {"y", "n"} and fixed.confidence and free.choices is free.confidence is None
    with pytest.raises(LoraEnsError, match="'north' is not among the choices"):
        loaded.fit(QUESTIONS)
    assert "7" in loaded.fit(QUESTIONS, choices="auto", epochs=1).predict(["a"])[0].choices
    assert "y" in loaded.predict(["a"])[0].choices
    for bad in ("yes", ["a"], ["a", "a "], ["a", ""]):
        with pytest.raises(LoraEnsError, match="choices"):
            loaded.predict(["a"], choices=bad)


def test_select_takes_doubtful_new_prompts_and_no_near_copies(trained, llama):
    ensemble = LoraEnsemble.from_pretrained(trained, backbone=llama)
    pool = [row["prompt"] for row in labelled(0, 400) + labelled(5000, 5020)]
    pool += [prompt.upper() + " " for prompt in pool[400:]]
    picked = ensemble.select(pool, 500)
    assert len({pool[n].lower().strip() for n in picked}) == len(picked) <= 100
    confidences = [p.confidence for p in ensemble.predict([pool[n] for n in picked])]
    assert np.diff(confidences).min() > -1e-4 and ensemble.select(pool, 5) == picked[:5]
