from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, roc_auc_score

from lora_ens.evaluation import metrics

METRICS = [metrics.auroc, metrics.aurc, metrics.prr, metrics.ece, metrics.brier]


def rows(most=40):
    """Scores with many ties, and both outcomes."""
    row = st.tuples(st.integers(0, 6).map(lambda n: n / 6), st.booleans())
    return st.lists(row, min_size=2, max_size=most).filter(lambda own: len({hit for _, hit in own}) == 2)


@given(rows())
def test_auroc_and_brier_agree_with_scikit_learn(own):
    score, right = zip(*own)
    assert metrics.auroc(score, right) == pytest.approx(roc_auc_score(right, score))
    assert metrics.brier(score, right) == pytest.approx(brier_score_loss(right, score))


@given(rows(), st.randoms())
def test_no_metric_depends_on_row_order(own, random):
    shuffled = random.sample(own, len(own))
    for metric in METRICS:
        assert metric(*zip(*own)) == pytest.approx(metric(*zip(*shuffled)))


@given(rows(most=6))
def test_aurc_is_the_mean_over_every_way_to_break_ties(own):
    def plain(order):
        errors = [not hit for _, hit in sorted(order, key=lambda row: -row[0])]
        return np.mean(np.cumsum(errors) / np.arange(1, len(errors) + 1))

    expected = np.mean([plain(order) for order in permutations(own)])
    assert metrics.aurc(*zip(*own)) == pytest.approx(expected)
    assert metrics.risk_coverage(*zip(*own)).mean() == pytest.approx(expected)


@given(rows())
def test_counts_equal_repeated_rows(own):
    score, right = map(np.array, zip(*own))
    counts = metrics.resamples([str(n // 2) for n in range(len(own))])[:4]
    for metric in METRICS:
        repeated = [metric(score.repeat(row), right.repeat(row)) for row in counts.astype(int)]
        np.testing.assert_allclose(metric(score, right, counts), repeated, atol=1e-9)


def test_prr_runs_from_random_to_perfect():
    right = [True, False, True, True, False]
    assert metrics.prr(right, right) == pytest.approx(1)
    assert metrics.prr([0.3] * 5, right) == pytest.approx(0)
    assert np.isnan(metrics.prr([1, 2], [True, True])) and np.isnan(metrics.auroc([1, 2], [True, True]))


def test_ece_equals_plain_bins_of_equal_mass():
    random = np.random.default_rng(0)
    confidence, right = np.sort(random.random(200)), random.random(200) < 0.5
    expected = np.abs((confidence - right).reshape(10, 20).mean(axis=1)).mean()
    assert metrics.ece(confidence, right) == pytest.approx(expected)


def test_intervals_resample_whole_groups_in_any_row_order():
    values, groups = np.repeat(np.arange(20.0), 10), [str(n // 10) for n in range(200)]

    def estimate(values, groups):
        return metrics.Estimate.of(metrics.mean(values, metrics.resamples(groups)))

    by_group, by_row = estimate(values, groups), estimate(values, [str(n) for n in range(200)])
    assert by_group.value == 9.5 and by_group.high - by_group.low > 2.5 * (by_row.high - by_row.low)
    assert estimate(values[::-1], groups[::-1]) == pytest.approx(by_group)


@pytest.mark.parametrize("seed", range(5))
def test_the_interval_of_ece_holds_its_estimate(seed):
    random = np.random.default_rng(seed)
    stated, counts = random.random(100), metrics.resamples(list(map(str, range(100))))
    value, low, high = metrics.Estimate.of(metrics.centred_ece(stated, random.random(100) < stated, counts))
    assert low < value < high
