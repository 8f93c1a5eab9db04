from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import QUESTIONS, labelled, random_ensemble

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.confidence.calibration import CALIBRATED_MEASURES, Calibrator
from lora_ens.data.example import Example
from lora_ens.data.splitting import split_validation
from lora_ens.evaluation import metrics


@pytest.fixture(scope="module")
def calibrated(llama, tmp_path_factory):
    """Members that answer "y" to everything, which is right for two prompts in three."""
    rows = [{"prompt": f"{n}?", "answer": "y" if n % 3 else "n"} for n in range(240)]
    ensemble = LoraEnsemble(llama, 2).fit(rows, epochs=3, learning_rate=0.01)
    folder = tmp_path_factory.mktemp("calibrated")
    ensemble.save_pretrained(folder)
    return SimpleNamespace(folder=folder, rows=rows, ensemble=ensemble)


def confidence(ensemble, **settings):
    return ensemble.predict(["1000?"], **settings)[0].confidence


def test_fit_calibrates_and_the_calibration_is_saved(calibrated):
    loaded = LoraEnsemble.from_pretrained(calibrated.folder)
    assert confidence(loaded) == confidence(calibrated.ensemble) and loaded.why_no_confidence() is None
    predictions = loaded.predict(calibrated.rows)
    accuracy = np.mean([p.answer == row["answer"] for p, row in zip(predictions, calibrated.rows)])
    assert np.mean([p.confidence for p in predictions]) == pytest.approx(accuracy, abs=0.15)
    assert all(0 < draft.confidence < 1 for draft in predictions[0].drafts)


def test_a_calibration_belongs_to_one_ensemble_as_it_stood(calibrated, llama, tmp_path):
    ensemble = LoraEnsemble.from_pretrained(calibrated.folder, backbone=llama)
    assert confidence(ensemble, max_new_tokens=9, batch_tokens=99) == pytest.approx(
        confidence(ensemble), abs=1e-3
    )
    assert confidence(ensemble, max_new_tokens=1) == 0
    for settings in ({"temperature": 0.5}, {"choose": "likelihood"}, {"estimator": "single"}):
        assert confidence(ensemble, **settings) is None
        assert next(iter(settings)) in ensemble.why_no_confidence(**settings)
    assert confidence(ensemble.with_members(["seed-0"])) is None
    assert confidence(LoraEnsemble.from_pretrained(calibrated.folder, backbone=llama, match="squad")) is None
    assert confidence(ensemble.with_members(ensemble.members).fit(QUESTIONS, epochs=1)) is None

    ensemble.replace_member("seed-1", calibrated.folder / "seed-0")
    ensemble.save_pretrained(tmp_path)
    assert confidence(ensemble) is confidence(LoraEnsemble.from_pretrained(tmp_path, backbone=llama)) is None
    assert 0 < confidence(ensemble.calibrate(calibrated.rows)) < 1


def test_too_few_answers_give_no_confidence_and_say_why(gpt2, caplog):
    ensemble = random_ensemble(gpt2).fit(QUESTIONS[:2], epochs=1, validation=QUESTIONS)
    assert confidence(ensemble) is None and "found 0 right" in caplog.text
    with pytest.raises(LoraEnsError, match="at least 10 whole answers"):
        ensemble.calibrate(QUESTIONS)


def test_a_model_that_is_always_right_gets_a_smoothed_confidence(llama):
    rows = [row | {"answer": "y"} for row in labelled(0, 200)]
    [p] = LoraEnsemble(llama, 1).fit(rows, choices=["y", "n"], learning_rate=0.02).predict(["a 100"])
    assert 0.9 < p.confidence <= 41 / 42 + 1e-9


@pytest.mark.parametrize("hits", [0, 1, 38, 40])
def test_a_smoothed_confidence_is_the_rule_of_succession_and_falls_with_likelihood(hits):
    calibrator = Calibrator.fit([{"likelihood": 0.8}] * 40, [n < hits for n in range(40)])
    unlikely, usual, sure = calibrator([{"likelihood": own} for own in (0.1, 0.8, 1)])
    assert usual == pytest.approx((hits + 1) / 42) == sure and unlikely < 0.15


def test_the_calibrator_recovers_a_known_probability():
    random = np.random.default_rng(0)
    signal = random.normal(size=6000)
    right = random.random(6000) < 1 / (1 + np.exp(-2 * signal))
    answers = [{"s": 50 * s + 7, "flat": 1.0} for s in signal]
    calibrator = Calibrator.fit(answers[:1000], right[:1000].tolist(), ["s", "flat"])
    assert metrics.ece(calibrator(answers[1000:]), right[1000:]) < 0.03


@given(st.integers(1, 600), st.integers(1, 300), st.booleans())
def test_validation_shares_no_context_or_prompt_with_training(count, distinct, contexts):
    def example(n):
        spelling = f"text {n % distinct}" if n % 2 else f"Text  {n % distinct} "
        return Example(str(n), ("a",), spelling) if contexts else Example(spelling, ("a",))

    examples = [example(n) for n in range(count)]
    kept, held_out, _ = split_validation(examples, "auto")
    assert len(kept) + len(held_out) == count and (not held_out or 30 <= len(held_out) <= count / 5)
    if contexts and distinct < 5:  # fixed documents, about which only the prompts are new
        assert not {examples[n].prompt for n in kept} & {e.prompt for e in held_out}
    else:
        assert not {examples[n].group.split()[1] for n in kept} & {e.group.split()[1] for e in held_out}


@pytest.mark.parametrize(("wrong", "measures"), [(5, 1), (29, 1), (30, len(CALIBRATED_MEASURES))])
def test_few_wrong_answers_are_calibrated_on_likelihood_alone(wrong, measures):
    answers = [dict.fromkeys(CALIBRATED_MEASURES, n / 99) for n in range(99)]
    weights = Calibrator.fit(answers, [n >= wrong for n in range(99)]).weights
    assert len(weights) == measures and weights["likelihood"] > 0


def test_confidence_tells_sure_prompts_from_toss_ups(trained, llama):
    predictions = LoraEnsemble.from_pretrained(trained, backbone=llama).predict(labelled(3000, 3100))
    sure, tossed = np.reshape([p.confidence for p in predictions], (-1, 2)).mean(axis=0)
    assert sure > 0.85 and tossed < 0.7


@pytest.mark.parametrize(
    ("rows", "shared", "validation"), [(250, {}, 0.1), (300, {"context": "One page."}, "auto")]
)
def test_a_small_share_or_a_single_context_is_calibrated(llama, rows, shared, validation):
    examples = [row | shared | {"answer": "yn"[n % 3 > 1]} for n, row in enumerate(labelled(0, rows))]
    ensemble = LoraEnsemble(llama, 1).fit(examples, validation=validation, choices="auto", epochs=1)
    assert ensemble.why_no_confidence() is None


def test_fit_says_why_it_set_nothing_aside(llama, caplog):
    ensemble = LoraEnsemble(llama, 1).fit(labelled(0, 2) * 100, epochs=1)
    assert "repeat a prompt or context" in ensemble.why_no_confidence() and "repeat a prompt" in caplog.text


def test_another_lambda_voids_the_calibration(calibrated, llama):
    def rule(size):
        return lambda answer, gold: answer[:size] == gold[:size]

    ensemble = LoraEnsemble.from_pretrained(calibrated.folder, backbone=llama, match=rule(1))
    ensemble.calibrate(calibrated.rows)
    for match, applies in ((rule(1), True), (rule(0), False), (lambda answer, gold: True, False)):
        ensemble.match = match
        assert (confidence(ensemble) is not None) == applies


def test_an_empty_answer_or_one_far_from_the_examples_is_not_made_sure(calibrated):
    [p], calibration = calibrated.ensemble.predict(["7?"]), calibrated.ensemble._manifest.calibration
    assert calibration.apply(replace(p, answer=""), Example("7?")).confidence == 0
    answers = [{"s": n / 99} for n in range(100)]
    calibrator = Calibrator.fit(answers, [n % 10 < n / 15 for n in range(100)], ["s"])
    assert calibrator([{"s": 50}]) < 0.8
