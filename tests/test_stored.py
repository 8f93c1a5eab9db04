"""What each released format version wrote still opens. The files in stored/ are never regenerated."""

import json
from pathlib import Path

import numpy as np
import pytest

from lora_ens import LoraEnsemble, LoraEnsembleClassifier, UncertaintyBoostingRegressor
from lora_ens.evaluation.report import publish
from lora_ens.evaluation.rows import Evaluation

STORED = Path(__file__).with_name("stored")
WITH_CONTEXTS = [{"context": "a y, 1 b.", "prompt": "a 1"}, {"context": "b 2. Or n and y.", "prompt": "b 2"}]
NOTES = [{"context": own, "prompt": "Code?"} for own in ("Xyzz.\n4.\nZzxy.\nYyxz.", "Xyzz.\nZzxy.\nYyxz.")]
NOTES += WITH_CONTEXTS[:1]


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_ensembles(version, tmp_path):
    expected = json.loads((STORED / f"ensemble-{version}.json").read_text())
    ensemble = LoraEnsemble.from_pretrained(STORED / f"ensemble-{version}", backbone=STORED / "backbone")
    ensemble.save_pretrained(tmp_path)
    prompts = ["a 1", "b 2"] if version < 3 else WITH_CONTEXTS if version < 5 else NOTES
    for own in (ensemble, LoraEnsemble.from_pretrained(tmp_path)):
        for p, record in zip(own.predict(prompts), expected):
            assert {name: getattr(p, name) for name in record} == pytest.approx(record, abs=1e-3)
            assert version > 4 or p.novelty is p.unfamiliar is p.no_answer is None


def test_an_ensemble_with_sentences_and_adaptive_members():
    ensemble = LoraEnsemble.from_pretrained(STORED / "ensemble-6", backbone=STORED / "backbone")
    [p], expected = ensemble.predict(["7"]), json.loads((STORED / "ensemble-6.json").read_text())
    assert p.samples == expected["samples"] and len(p.samples) < len(ensemble.members)
    assert [own.confidence for own in (p, *p.sentences)] == pytest.approx(expected["confidences"], abs=1e-3)


def test_an_ensemble_with_a_trunk_and_runners_up():
    ensemble = LoraEnsemble.from_pretrained(STORED / "ensemble-7", backbone=STORED / "backbone")
    for record in json.loads((STORED / "ensemble-7.json").read_text()):
        [p] = ensemble.predict([record["row"]])
        assert (p.answer, [own.answer for own in p.runners_up]) == (record["answer"], record["runners_up"])
        assert p.confidence == pytest.approx(record["confidence"], abs=1e-3)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_predictions(version, tmp_path):
    evaluation = Evaluation.read(STORED / f"rows-{version}")
    assert [row.prompt for row in evaluation.rows] == ["a 0", "b 1", "a 2", "b 3"]
    assert "b 3" in publish(evaluation, tmp_path).read_text()


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_boosting_models(version, monkeypatch):
    monkeypatch.chdir(STORED)
    expected = json.loads(Path(f"boosting-{version}.json").read_text())
    model = UncertaintyBoostingRegressor.from_pretrained(f"boosting-{version}")
    np.testing.assert_allclose(model.predict_interval(expected["rows"]), expected["interval"], atol=1e-3)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_classifiers(version):
    expected = json.loads((STORED / f"classifier-{version}.json").read_text())
    model = LoraEnsembleClassifier.from_pretrained(
        STORED / f"classifier-{version}", backbone=STORED / "backbone"
    )
    for own, record in zip(
        model.assess([own.split("|") for own in expected]), expected.values(), strict=True
    ):
        assert own.answer == record.pop("answer")
        assert {name: getattr(own, name) for name in record} == pytest.approx(record, abs=1e-3)
