"""The regressor: scikit-learn's contract, honest intervals, and what each option does."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from lora_ens import LoraEnsError
from lora_ens import UncertaintyBoostingRegressor as Regressor
from lora_ens.boosting.fusion import fit_variance
from lora_ens.boosting.learner import Targets, fold_numbers
from lora_ens.boosting.learners.forest import Forest
from lora_ens.evaluation.regression import metrics

TWO = {"first": ["a"], "second": ["b"]}


def table(rows, seed=0, people=None):
    random = np.random.default_rng(seed)
    person = np.arange(rows) % (people or rows)
    frame = pd.DataFrame(random.normal(size=(rows, 4))[person], columns=["a", "b", "junk", "luck"])
    frame[["a", "b", "junk"]] += 0.1 * random.normal(size=(rows, 3))
    return frame.assign(person=[f"{seed}-{n}" for n in person], noise=random.normal(size=rows))


def fit(frame, y, modalities=TWO, groups=None, **settings):
    return Regressor(modalities, **{"learners": Forest(60), "random_state": 0} | settings).fit(
        frame, y, groups
    )


def rmse(model, frame, y):
    return np.sqrt(np.mean((model.predict(frame) - y) ** 2))


def coverage(model, frame, y):
    low, high = model.predict_interval(frame, level=0.9)
    return np.mean((low <= y) & (y <= high))


@parametrize_with_checks([Regressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_complementary_modalities_add_up_and_a_useless_one_does_no_harm():
    train, new = table(600), table(1000, 1)
    y, truth = (own.a + own.b + 0.1 * own.noise for own in (train, new))
    learned, mean = (fit(train, y, fusion=rule) for rule in ("learned", "mean"))
    assert rmse(learned, new, truth) < 0.97 * rmse(mean, new, truth)
    with_junk = fit(train, y, TWO | {"junk": ["junk"]})
    assert rmse(with_junk, new, truth) < 1.05 * rmse(learned, new, truth)
    assert with_junk.predict_modalities(new)["junk", "weight"].mean() < 0.15


def test_groups_with_real_signal_beat_the_mean_by_30_percent():
    train, new = table(640, people=80), table(1600, 1, people=400)
    y, truth = (2 * own.a + own.b + 0.5 * own.luck + 0.2 * own.noise for own in (train, new))
    model = fit(train, y, {"first": ["a", "junk"], "second": ["b"]}, "person", learners=None)
    assert rmse(model, new, truth) < 0.7 * np.sqrt(np.mean((truth - y.mean()) ** 2))
    assert coverage(model, new, truth) > 0.85


def test_people_who_can_be_recognised_do_not_narrow_the_intervals(caplog):
    train, new = table(400, people=40), table(1000, 1, people=500)
    grouped, leaky = (
        fit(train, train.luck, {"all": ["a", "b", "junk"]}, groups) for groups in ("person", None)
    )
    assert coverage(grouped, new, new.luck) > 0.85 > 0.6 > coverage(leaky, new, new.luck)
    assert rmse(grouped, new, new.luck) < 1.05 * np.sqrt(np.mean((new.luck - train.luck.mean()) ** 2))
    assert "only 40 groups" in caplog.text


@pytest.mark.parametrize("fusion", ["learned", "mean", "inverse_sigma"])
@pytest.mark.parametrize("sigma", ["spread", "jackknife"])
def test_a_learner_that_memorises_noise_still_covers(fusion, sigma):
    train, new = table(500), table(3000, 1)
    model = fit(train, train.noise, fusion=fusion, learners=Forest(60, sigma))
    assert coverage(model, new, new.noise) == pytest.approx(0.9, abs=0.035)


def test_sigma_follows_the_noise():
    train, new = table(1500), table(500, 1)
    _, sigma = fit(train, train.noise * np.where(train.a > 0, 2, 0.2), {"a": "a"}).predict(
        new, return_std=True
    )
    assert sigma[new.a > 0.2].mean() > 3 * sigma[new.a < -0.2].mean()


@pytest.mark.parametrize("learner", ["forest", {"learner": "mlp", "epochs": 5}])
def test_twenty_rows_a_huge_target_and_a_constant_modality(learner):
    frame = table(20).assign(b=1.0)
    small, large = (
        fit(frame, scale * frame.a, learners=dict.fromkeys(TWO, learner)).predict(frame, return_std=True)
        for scale in (1, 10_000)
    )
    assert np.isfinite(small).all() and (small[1] > 0).all()
    assert np.median(large[1] / small[1]) == pytest.approx(10_000, rel=0.2)


def test_a_constant_target():
    mean, sigma = fit(table(20), np.full(20, 0.1)).predict(table(5, 1), return_std=True)
    assert mean == pytest.approx(0.1) and (sigma > 0).all() and (sigma < 1e-4).all()


def test_a_row_that_lacks_a_modality_is_predicted_from_the_others():
    train, new = table(600), table(1500, 1)
    y, truth = (own.a + 2 * own.b for own in (train, new))
    train.loc[::5, "b"] = np.nan
    model, lacking = fit(train, y), new.assign(b=np.nan)
    parts = model.predict_modalities(lacking)
    assert parts["second", "mean"].isna().all() and not parts["second", "weight"].any()
    assert (
        model.predict(lacking, return_std=True)[1].mean()
        > 1.4 * model.predict(new, return_std=True)[1].mean()
    )
    assert coverage(model, lacking, truth) == pytest.approx(0.9, abs=0.04)
    assert model.predict(lacking.assign(a=None)[:3]) == pytest.approx(y.mean())
    mixed = pd.concat([new[:2], lacking[:2]])
    assert model.predict(mixed) == pytest.approx([*model.predict(new[:2]), *model.predict(lacking[:2])])


def test_modalities_that_never_meet_in_training():
    frame = table(80)
    split = frame.assign(a=frame.a.where(frame.index < 45), b=frame.b.where(frame.index >= 45))
    assert np.isfinite(fit(split, frame.a).predict(frame, return_std=True)).all()


def test_categories_dates_and_gaps_need_no_preparation():
    colour = np.array(["red", "Blue", None, "green"], object)[np.arange(200) % 4]
    frame = pd.DataFrame({"colour": colour, "day": pd.date_range("2020", periods=200), "n": [1, None] * 100})
    y = 5.0 * (frame.colour == "red") + np.arange(200) / 100
    model = fit(frame, y, None)
    assert rmse(model, frame, y) < 0.2
    assert model.predict(frame.assign(colour=" RED")[:8]).min() > 3
    assert np.isfinite(model.predict(frame.assign(colour="mauve"))).all()


@pytest.mark.parametrize("boosting", ["uncertainty", "loss", "both", "none"])
def test_row_weights_come_from_the_learner_before(boosting, monkeypatch):
    given, original = [], Forest.fit_held_out
    monkeypatch.setattr(Forest, "fit_held_out", lambda s, x, t, r: given.append(t) or original(s, x, t, r))
    frame = table(200)
    mean, sigma = fit(frame, frame.a * frame.noise, boosting=boosting).committee_.stages[0].held_out
    loss, doubt = (own / own.mean() for own in (np.abs(given[0].y - mean), sigma))
    expected = {"uncertainty": doubt, "loss": loss, "both": (doubt + loss) / 2, "none": np.ones(200)}[
        boosting
    ]
    assert (given[0].weights == 1).all() and given[1].weights == pytest.approx(expected.clip(min=0.05))


def test_the_fixed_fusions_equal_their_formulas():
    frame = table(100)
    for rule, power in (("mean", 0), ("inverse_sigma", -1)):
        model = fit(frame, frame.a, fusion=rule)
        means, sigmas = (
            model.predict_modalities(frame).xs(part, axis=1, level=1) for part in ("mean", "std")
        )
        assert model.predict(frame) == pytest.approx(np.average(means, axis=1, weights=sigmas**power))


def test_the_jackknife_equals_its_definition():
    frame, forest = table(30)[["a", "b"]], Forest(4000, "jackknife", "classic")
    forest.fit_held_out(
        frame, Targets(frame.a.to_numpy(), np.ones(30), np.arange(30)), np.random.default_rng(0)
    )
    draws = np.random.default_rng(0).integers(30, size=(4000, 30), dtype=np.int32)
    counts = np.array([np.bincount(draw, minlength=30) for draw in draws])
    x = ((frame - frame.mean()) / frame.std(ddof=0)).to_numpy(np.float32, copy=True)
    each = np.array([tree.predict(np.ascontiguousarray(x))[:, 0] for tree in forest.trees_])
    covariances = (counts - counts.mean(axis=0)).T @ (each - each.mean(axis=0)) / 4000
    expected = (covariances**2).sum(axis=0) - 30 * each.var(axis=0) / 4000
    assert forest.predict(frame).sigma ** 2 == pytest.approx(expected, rel=0.02)


def test_pipeline_and_grid_search_keep_groups_in_inner_splits(monkeypatch):
    frame, groups, original = table(120, people=12), [], Forest.fit_held_out
    monkeypatch.setattr(
        Forest, "fit_held_out", lambda s, x, t, r: groups.append(len(set(t.groups))) or original(s, x, t, r)
    )
    grid = {"boosting": ["none", "loss"]}
    GridSearchCV(Regressor(TWO, learners=Forest(20), groups="person"), grid, cv=GroupKFold(2)).fit(
        frame, frame.a, groups=frame.person
    )
    with sklearn.config_context(enable_metadata_routing=True):
        GridSearchCV(Regressor(TWO, learners=Forest(20)), grid, cv=GroupKFold(2)).fit(
            frame, frame.a, groups=frame.person
        )
    assert set(groups) == {6, 12}
    pipeline = make_pipeline(
        StandardScaler().set_output(transform="pandas"), Regressor(TWO, learners=Forest(20))
    )
    assert pipeline.fit(frame[["a", "b"]], frame.a).score(frame[["a", "b"]], frame.a) > 0.9


def test_the_column_of_groups_is_no_feature_and_columns_are_found_by_name():
    frame = table(60, people=10)
    model = fit(frame, frame.a, None, "person")
    assert model.predict(frame.drop(columns="person").iloc[:, ::-1]) == pytest.approx(model.predict(frame))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modalities": {"m": ["A"]}}, "no column 'A'; it has 'a', 'b'"),
        ({"modalities": {"m": []}}, "has no columns"),
        ({"boosting": "ada"}, "boosting is 'ada'"),
        ({"learners": {"third": "mlp"}}, "learners names 'third'"),
        ({"learners": "tree"}, "no learner 'tree'"),
        ({"learners": {"first": {"depth": 3}}}, "no setting 'depth'"),
        ({"groups": [1] * 20}, "1 group of rows"),
        ({"groups": [None] * 20}, "Row 1 has no group"),
        ({"y": [1.0] * 19 + [np.nan]}, "NaN or infinity in row 20"),
        ({"frame": table(20).assign(a=np.inf)}, "'a' holds infinity"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(LoraEnsError, match=message):
        fit(**{"frame": table(20), "y": np.arange(20)} | change)


def test_select_takes_doubtful_rows_and_no_copies():
    train = table(800)
    model = fit(train, train.noise * np.where(train.a > 1, 3, 0.1), {"a": ["a", "b"]})
    pool = pd.concat([table(100, 1)] * 3, ignore_index=True)
    picked = model.select(pool, 8)
    assert (pool.a[picked] > 0.9).all() and len({index % 100 for index in picked}) == 8


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(2, 7))
def test_folds_keep_groups_whole(groups, count):
    folds = fold_numbers(np.array(groups), count, np.random.default_rng(0))
    assert len(set(zip(groups, folds))) == len(set(groups)) and len(set(folds)) == min(
        count, len(set(groups))
    )


def test_known_variances_are_recovered():
    random = np.random.default_rng(0)
    signs = random.exponential(size=(20_000, 2))
    errors = random.normal(size=20_000) * np.sqrt(0.5 + 2 * signs[:, 0])
    assert fit_variance(signs, errors, np.arange(20_000)) == pytest.approx([0.5, 2, 0], abs=0.1)


def test_crps_equals_its_integral():
    cdf = stats.norm(1, 2).cdf
    expected = (
        integrate.quad(lambda x: cdf(x) ** 2, -30, 3)[0]
        + integrate.quad(lambda x: (1 - cdf(x)) ** 2, 3, 30)[0]
    )
    assert metrics.crps(3, 1, 2) == pytest.approx(expected)


def test_forests_and_help_import_no_torch():
    code = (
        "import sys, lora_ens, lora_ens.cli.boost, lora_ens.cli.predict;"
        "lora_ens.UncertaintyBoostingRegressor().fit([[1], [2], [3]], [1, 2, 3]);"
        "print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
