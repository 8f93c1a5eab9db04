"""Unfamiliar input."""

import json

import numpy as np
import pytest
import torch
from tiny import labelled
from transformers import AutoModel

from lora_ens import LoraEnsemble
from lora_ens.confidence.calibration import Calibrator
from lora_ens.confidence.novelty import Novelty, Vectors
from lora_ens.data import Example
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.inference.embedding import embed

FOREIGN = ["Wie spät ist es?", "SELECT * FROM users;", "今天天气怎么样"]


def draw(random, count, shift=0.0):
    """Means of 4 to 40 states that vary along five of 60 directions, and a little along the rest."""
    sizes, scale = random.integers(4, 40, count), np.where(np.arange(60) < 5, 1, 0.1)
    values = random.normal(size=(count, 60)) * scale / np.sqrt(sizes)[:, None]
    return Vectors(values + shift * (np.arange(60) == 30), sizes)


@pytest.mark.parametrize("rows", [30, 300])
def test_few_familiar_inputs_are_flagged_however_short_and_a_slight_shift_is(rows):
    random, flagged, caught = np.random.default_rng(0), [], []
    for _ in range(20):
        novelty = Novelty.fit(draw(random, rows), np.arange(rows) % 5)
        novelty = novelty.calibrated(novelty.distances(draw(random, rows // 3)))
        familiar = draw(random, 300)
        for found, vectors in ((flagged, familiar.only(familiar.sizes < 8)), (caught, draw(random, 50, 0.7))):
            found += [novelty.familiarity(own).unfamiliar for own in novelty.distances(vectors)]
    assert np.mean(flagged) <= 0.02 and np.mean(caught) > 0.8


def test_novelty_is_a_share_of_the_calibration_inputs_and_confidence_only_falls():
    novelty = Novelty([], 3.0, []).calibrated(np.linspace(0, 2, 1001))
    shares, flags, weights = zip(*map(novelty.familiarity, [-9, 0.5, 1.5, 2.5, 3, 3.1, 9]))
    assert shares == pytest.approx([0, 0.25, 0.75, 1, 1, 1, 1]) and flags == (False,) * 5 + (True,) * 2
    assert weights[:3] == (1, 1, 1) and weights[4] == 0.5 and (np.diff(weights[2:]) < 0).all()


@torch.no_grad()
def test_a_vector_is_the_mean_state_of_transformers_first_block(gpt2):
    ensemble, plain = LoraEnsemble(gpt2, 1), AutoModel.from_pretrained(gpt2.name)
    encoder, plain.h = encoder_for(ensemble._roster, ensemble._manifest), plain.h[:1]
    examples = [Example("Who?"), Example("And when, then?"), Example("Who?")]
    for example, vector in zip(examples, embed(gpt2, encoder, examples, False).values):
        states = plain(torch.tensor([[encoder.end, *encoder.question(example)]])).last_hidden_state
        np.testing.assert_allclose(vector, states[0, 1:].mean(dim=0), atol=1e-4)


def test_a_foreign_prompt_abstains_with_or_without_a_threshold(trained, llama):
    ensemble = LoraEnsemble.from_pretrained(trained, backbone=llama)
    familiar = ensemble.predict(labelled(100, 200))
    assert sum(p.unfamiliar for p in familiar) <= 2 and {p.abstain for p in familiar} <= {None, True}
    for _ in range(2):
        for p in ensemble.predict(FOREIGN):
            assert (p.unfamiliar, p.abstain, p.novelty) == (True, True, 1) and p.confidence < 0.1
        ensemble.calibrate(labelled(500, 700), max_error=0.4)
    assert ensemble.with_members(["seed-0"]).predict(FOREIGN)[0].unfamiliar


def test_where_one_prompt_fits_all_the_context_counts(llama):
    rows = [{"context": own["prompt"], "prompt": "Kind?", "answer": "y"} for own in labelled(0, 60)]
    ensemble = LoraEnsemble(llama, 1).fit(rows, epochs=1)
    asked = [("a 34", "Kind?"), (FOREIGN[2], "Kind?"), ("a 34", FOREIGN[0])]
    predictions = ensemble.predict([{"context": own, "prompt": prompt} for own, prompt in asked])
    assert [p.unfamiliar for p in predictions] == [False, True, True]


def test_earlier_training_data_stays_familiar(trained, llama):
    ensemble = LoraEnsemble.from_pretrained(trained, backbone=llama)
    ensemble.fit([{"prompt": f"SELECT {n} FROM users;", "answer": "y"} for n in range(40)], epochs=1)
    predictions = ensemble.predict(["a 222", "SELECT 41 FROM users;", FOREIGN[2]])
    assert [p.unfamiliar for p in predictions] == [False, False, True]


def test_an_ensemble_that_knows_nothing_of_its_earlier_data_claims_nothing(trained, llama, tmp_path):
    LoraEnsemble.from_pretrained(trained, backbone=llama).save_pretrained(tmp_path)
    path = tmp_path / "ensemble.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"detector": None, "calibration": None}))
    ensemble = LoraEnsemble.from_pretrained(tmp_path, backbone=llama).fit(labelled(900, 940), epochs=1)
    assert [(p.novelty, p.unfamiliar) for p in ensemble.predict(FOREIGN[:1])] == [(None, None)]
    assert ensemble.fit(labelled(0, 60), epochs=1).predict(FOREIGN[2:])[0].unfamiliar


@pytest.mark.parametrize("sign", [-1, 1])
def test_distance_can_only_lower_confidence(sign):
    random = np.random.default_rng(0)
    rows = [{"likelihood": 0.5, "distance": own} for own in random.normal(size=200)]
    right = [sign * row["distance"] + random.normal() > 0 for row in rows]
    calibrator = Calibrator.fit(rows, right, usual=["likelihood"], against="distance")
    near, far = calibrator([{"likelihood": 0.5, "distance": own} for own in (-1, 1)])
    assert near > far + 0.3 if sign < 0 else near == far
