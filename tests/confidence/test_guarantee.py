"""The abstention guarantee as a statistical claim: over seeded draws, it fails no more often than stated."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom
from tiny import random_ensemble

from lora_ens import LoraEnsemble, LoraEnsError
from lora_ens.data.example import Example
from lora_ens.data.tokenization.template import Encoder
from lora_ens.inference.pipeline import Pipeline

DRAWS, ROWS, MAX_ERROR = 100, 600, 0.1
MOST_FAILURES = binom.ppf(0.95, DRAWS, 0.1)


def example(score, right, name="", context=""):
    return Example(f"{score:.9f} {name}", ("y" if right else "n",), context)


def error_rate(least, slope):
    """Among scores above `least`, where a score s is wrong with probability 0.11 - slope * s."""
    return 0.11 - slope * (1 + least) / 2


def independent(random, slope):
    scores = random.random(ROWS)
    rows = map(example, scores, random.random(ROWS) > 0.11 - slope * scores)
    return list(rows), lambda least: error_rate(least, slope)


def several_a_context(random, slope):
    """Ten questions on a context are all right or all wrong."""
    scores = random.random(ROWS // 5)
    contexts = enumerate(zip(scores, random.random(len(scores)) > 0.11 - slope * scores))
    rows = [example(*own, name, f"context {n}") for n, own in contexts for name in range(10)]
    return rows, lambda least: error_rate(least, slope)


def repeated(random, slope):
    """Three common prompts, answered wrongly, are a fifth of the traffic. The others are always right."""
    common = random.random(3) * (0.3 if slope else 1)
    rows = [
        example(random.choice(common), False) if random.random() < 0.2 else example(random.random(), True)
        for _ in range(ROWS)
    ]

    def rate(least):
        wrong = 0.2 * np.mean(common.round(9) >= least)
        return wrong / (wrong + 0.8 * (1 - least))

    return rows, rate


@pytest.fixture
def ensemble(gpt2, monkeypatch):
    """It answers "y", with the likelihood that each prompt begins with."""
    made = random_ensemble(gpt2, 1)
    [scored] = made.score(["a"], ["y"])

    def predict(self, same, reranker, extraction, structure):
        scores = (float(own.prompt.split()[0]) for own in self.examples)
        return [replace(scored, measures=scored.measures | {"likelihood": s, "votes": 1}) for s in scores]

    monkeypatch.setattr(Pipeline, "generate", predict)
    monkeypatch.setattr(Encoder, "prompts", lambda *_: [])  # nothing reads their tokens
    return made


@pytest.mark.parametrize("traffic", [independent, repeated, several_a_context])
@pytest.mark.parametrize("slope", [0, 0.11], ids=["hopeless", "informative"])
def test_the_promise_holds_for_the_traffic_as_it_comes(ensemble, traffic, slope):
    random, found, failures = np.random.default_rng(0), 0, 0
    for _ in range(DRAWS):
        rows, true_rate = traffic(random, slope)
        with suppress(LoraEnsError):
            threshold = ensemble.with_members(["seed-0"]).calibrate(rows, max_error=MAX_ERROR).threshold
            found, failures = found + 1, failures + (true_rate(threshold.value) > MAX_ERROR)
    assert failures <= MOST_FAILURES
    assert found > DRAWS / 2 or not slope


def test_common_mistakes_count_as_often_as_they_come(llama):
    def traffic(rows, seed, common_share):
        random = np.random.default_rng(seed)
        return [
            {"prompt": f"parcel {random.integers(1, 4) * 1111}", "answer": "n"}
            if random.random() < common_share
            else {"prompt": f"parcel {random.integers(10**4, 10**6)}", "answer": "y"}
            for _ in range(rows)
        ]

    ensemble = LoraEnsemble(llama, 1).fit(traffic(60, 0, 0), choices=["y", "n"], learning_rate=0.02)
    assert ensemble.calibrate(traffic(200, 1, 0), max_error=0.05).threshold.answered == 1
    with pytest.raises(LoraEnsError, match="a repeated prompt counts once"):
        ensemble.calibrate(traffic(60, 2, 0.4), max_error=0.05)
