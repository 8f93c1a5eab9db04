"""The default learner, boosting on residuals, and what a regressor takes and gives beside one target."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor

from lora_ens import LoraEnsError
from lora_ens import UncertaintyBoostingRegressor as Regressor
from lora_ens.boosting import trees
from lora_ens.boosting.learners.stacking import perceptrons, tree_models

QUICK = {"all": {"learner": "forest", "trees": 40}}


def table(rows, seed):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 4)), columns=["a", "b", "c", "noise"])
    return frame.drop(columns="noise"), frame.noise


(X, NOISE), (NEW, NEW_NOISE) = table(400, 0), table(2000, 1)


def test_the_stack_beats_a_forest_by_far_on_a_smooth_table():
    x, y = make_friedman1(2600, noise=0.5, random_state=0)
    stack, forest = (
        Regressor(learners=own, random_state=0).fit(x[:600], y[:600]) for own in (None, "forest")
    )
    assert 1 - stack.score(x[600:], y[600:]) < 0.3 * (1 - forest.score(x[600:], y[600:]))
    low, high = stack.predict_interval(x[600:])
    assert np.mean((low <= y[600:]) & (y[600:] <= high)) == pytest.approx(0.9, abs=0.035)


def test_soap_beats_plain_adam_on_correlated_columns(monkeypatch):
    def columns(x):
        return pd.DataFrame({"in": x.a, "out": x.a + 0.1 * x.b, "other": x.a + 0.1 * x.c})

    def error():
        return 1 - Regressor(random_state=0).fit(columns(X), X.b * X.c).score(columns(NEW), NEW.b * NEW.c)

    ours = error()
    monkeypatch.setattr(perceptrons, "MAX_ROTATED", 0)
    assert ours < 0.3 * error()


def test_on_a_large_table_boosting_on_histograms_beats_random_splits(shared_data, tmp_path, monkeypatch):
    x = pd.read_csv(shared_data / "uci/power.csv.gz")
    y, model = x.pop(x.columns[-1]), Regressor(learners={"all": {"folds": 2}}, random_state=0)
    model.fit(x[:7000], y[:7000]).save_pretrained(tmp_path)
    found = Regressor.from_pretrained(tmp_path).predict(x[7000:])
    np.testing.assert_array_equal(found, model.predict(x[7000:]))
    monkeypatch.setattr(tree_models, "RANDOM_SPLITS_UP_TO", 7000)
    plain = model.fit(x[:7000], y[:7000]).predict(x[7000:])
    assert np.std(found - y[7000:]) < 0.98 * np.std(plain - y[7000:])


@pytest.mark.parametrize("weights", [np.arange(400) % 3, np.arange(400) % 2], ids=["uneven", "even"])
def test_trees_boosted_on_histograms_predict_as_scikit_learns(weights):
    x, y, new = X.to_numpy(np.float32), (X.a * X.b + 3).to_numpy(), np.ascontiguousarray(NEW, np.float32)
    offset, grown = trees.boost(x, y, weights, 0, max_iter=5)
    kept, twin = weights > 0, HistGradientBoostingRegressor(max_iter=5, random_state=0)
    twin.fit(x[kept], y[kept], weights[kept])
    np.testing.assert_allclose(offset + trees.total(grown, new), twin.predict(new), atol=1e-6)


def test_the_stacks_sigma_follows_the_noise():
    model = Regressor(random_state=0).fit(X, X.b + NOISE * np.where(X.a > 0, 2, 0.2))
    sigma = model.predict(NEW, return_std=True)[1]
    assert sigma[NEW.a > 0.3].mean() > 3 * sigma[NEW.a < -0.3].mean()


def test_the_networks_gradient_equals_autograds():
    random = np.random.default_rng(0)
    layers = [random.normal(size=(2, *shape)) for shape in ((4, 5), (6, 5), (6, 1))]
    x, y, ours = random.normal(size=(2, 7, 3)), random.normal(size=(2, 7)), list(map(np.empty_like, layers))
    perceptrons.backpropagate(layers, x, y, ours)
    twins, state = [torch.tensor(layer, requires_grad=True) for layer in layers], torch.tensor(x)
    for number, layer in enumerate(twins):
        state = (state.relu() if number else state) @ layer[:, :-1] + layer[:, -1:]
    ((state[..., 0] - torch.tensor(y)) ** 2 / 2).mean(dim=1).sum().backward()
    for own, twin in zip(ours, twins):
        np.testing.assert_allclose(own, twin.grad, atol=1e-10)


def test_boosting_on_residuals_pays_where_modalities_complement_each_other(tmp_path):
    y, truth = (3 * x.a + np.sin(3 * x.b) + 0.1 * noise for x, noise in ((X, NOISE), (NEW, NEW_NOISE)))
    modalities = {"weak": "b", "junk": "c", "strong": "a"}
    boosted, plain = (
        Regressor(modalities, boosting=own, random_state=0).fit(X, y) for own in ("auto", "none")
    )
    assert 1 - boosted.score(NEW, truth) < 0.6 * (1 - plain.score(NEW, truth))
    assert truth.between(*boosted.predict_interval(NEW)).mean() == pytest.approx(0.9, abs=0.04)
    assert boosted.importances().index.tolist() == ["a", "b", "c"]
    lacking = pd.concat([NEW[:50], NEW[:50].assign(b=np.nan)])
    np.testing.assert_allclose(boosted.predict(lacking)[50:], plain.predict(lacking)[50:])
    boosted.save_pretrained(tmp_path)
    pd.testing.assert_frame_equal(
        Regressor.from_pretrained(tmp_path).assess(lacking), boosted.assess(lacking)
    )


def test_intervals_hold_where_each_modality_errs_far_more_than_their_fusion():
    y, truth = (2 * x.a + x.b + 0.3 * noise for x, noise in ((X, NOISE), (NEW, NEW_NOISE)))
    model = Regressor({"first": ["a", "c"], "second": "b"}, boosting="none", random_state=0).fit(X, y)
    assert truth.between(*model.predict_interval(NEW)).mean() == pytest.approx(0.9, abs=0.04)


def test_several_targets_equal_a_model_each(tmp_path):
    y = pd.DataFrame({"heat": X.a + NOISE / 9, "cold": (100 * X.b).mask(X.index < 30)})
    Regressor(learners=QUICK, random_state=0).fit(X, y).save_pretrained(tmp_path)
    both = Regressor.from_pretrained(tmp_path)
    for number, (name, own) in enumerate(y.items()):
        alone = Regressor(learners=QUICK, random_state=0).fit(X[own.notna()], own.dropna())
        np.testing.assert_allclose(both.predict(NEW)[:, number], alone.predict(NEW))
        np.testing.assert_allclose(both.assess(NEW)[f"{name}_high"], alone.predict_interval(NEW)[1])
    assert both.predict_quantiles(NEW).shape == (2000, 3, 2)
    assert both.predict_modalities(NEW)["cold", "all", "std"].min() > 0


def test_weights_steer_the_mean_and_the_intervals():
    trusted = X.index % 2 == 0
    y = X.a + NOISE / 5 + 4 * ~trusted
    model = Regressor(random_state=0).fit(X, y, sample_weight=np.where(trusted, 1, 0.001))
    low, high = model.predict_interval(NEW)
    assert model.score(NEW, NEW.a) > 0.95 and np.mean(high - low) < 1.2
    with pytest.raises(LoraEnsError, match="weight of row 1 is -1"):
        model.fit(X, y, sample_weight=-np.ones(400))


def test_quantiles_are_ordered_and_hold_their_shares():
    shares, model = [0.05, 0.3, 0.5, 0.7, 0.95], Regressor(learners=QUICK, random_state=0)
    found = model.fit(X, X.a + np.exp(NOISE)).predict_quantiles(NEW, shares)
    assert (np.diff(found) >= 0).all()
    assert (found > (NEW.a + np.exp(NEW_NOISE)).to_numpy()[:, None]).mean(axis=0) == pytest.approx(
        shares, abs=0.06
    )
    np.testing.assert_allclose(found[:, [0, -1]].T, model.predict_interval(NEW))


def test_columns_can_be_left_out_and_the_rest_are_listed():
    y = X.a + 2 * X.b + NOISE / 9
    model = Regressor(learners=QUICK, ignore=["leak"], random_state=0).fit(X.assign(leak=y), y)
    assert model.importances().to_dict() == pytest.approx({"b": 0.8, "a": 0.2, "c": 0}, abs=0.07)
    with pytest.raises(LoraEnsError, match="no column 'leak'"):
        model.fit(X, y)


def test_select_spreads_its_picks_and_prefers_what_training_lacked():
    known = X[X.a < 0.5]
    model = Regressor(random_state=0).fit(known, np.sin(2 * known.a) + known.a * known.b)
    picked = NEW.iloc[model.select(NEW, 30)]
    assert np.mean(picked.a > 0.5) > 1.5 * np.mean(NEW.a > 0.5) and np.mean(picked.a < 0.5) > 0.1
