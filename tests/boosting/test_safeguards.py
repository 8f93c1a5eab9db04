"""Intervals hold on tables as people have them, whichever learner reads the table."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ens import UncertaintyBoostingRegressor as Regressor
from lora_ens.boosting import screening

FOREST = {"learner": "forest", "trees": 60}
both_learners = pytest.mark.parametrize("learner", [None, FOREST], ids=["default", "forest"])


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=["a", "b", "c"])
    return frame.assign(y=3 * frame.a + 2 * frame.b + random.normal(size=rows))


TRAIN, NEW = table(300), table(1000, 1)


def fit(train, learner=FOREST, modalities=None, **arguments):
    model = Regressor(modalities, learners=dict.fromkeys(modalities or ["all"], learner), random_state=0)
    return model.fit(train.drop(columns="y"), train.y, **arguments)


def coverage(model, rows):
    return rows.y.between(*model.predict_interval(rows)).mean()


def rmse(model, rows):
    return np.sqrt(np.mean((model.predict(rows) - rows.y) ** 2))


@both_learners
def test_a_clean_table_is_neither_widened_nor_flagged(learner):
    model, new = fit(table(1000), learner), table(4000, 1)
    forecast = model.forecast(new)
    assert 0.88 < coverage(model, new) < 0.92 and forecast.unfamiliar.mean() < 0.02
    assert forecast.widening.mean() < 0.03 * forecast.fused.sigma.mean()
    assert np.mean(forecast.novelty < 0.5) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(("name", "step"), [("id", 1), ("nr", 1), ("CustomerID", 37)])
def test_an_identifier_in_a_sorted_file_is_left_out(name, step, caplog):
    model = fit(TRAIN.sort_values("y").assign(**{name: step * np.arange(300)}))
    assert coverage(model, NEW) > 0.85 and f"Leaving out {name!r}" in caplog.text


def test_whole_numbers_that_measure_something_are_kept():
    frame = TRAIN.assign(year=np.arange(1700, 2000), income=(1e6 * TRAIN.c).round())
    assert {"year", "income"} < set(fit(frame).importances().index)


@both_learners
def test_copies_of_rows_count_as_one(learner):
    thrice = pd.concat([TRAIN] * 3).sample(frac=1, random_state=0).assign(id=range(900))
    model = fit(thrice, learner)
    assert coverage(model, NEW) > 0.85
    np.testing.assert_allclose(model.predict_interval(NEW), fit(TRAIN, learner).predict_interval(NEW))


def test_rows_that_agree_by_chance_are_no_copies():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.integers(3, size=400), "kind": random.choice(["x", "z"], 400)})
    frame["y"] = 5.0 * (frame["size"] == 1) + (frame.kind == "x")
    assert rmse(fit(frame), frame) < 0.05


def visits(subjects, seed, name):
    random = np.random.default_rng(seed)
    frame, subject = table(6 * subjects, seed), np.repeat(range(subjects), 6)
    level = random.normal(scale=5, size=subjects)[subject]
    return frame.assign(subject=[name(seed, n) for n in subject], y=frame.y + level)


@both_learners
@pytest.mark.parametrize("name", [lambda seed, n: f"s{seed}-{n}", lambda seed, n: 2 * n + seed], ids="tn")
def test_subjects_that_nobody_declared(learner, name):
    train, new = visits(60, 0, name), visits(200, 1, name)
    model = fit(train, learner)
    assert coverage(model, new) > 0.85 and model.assess(train).unfamiliar.mean() < 0.05
    assert set(model.assess(new).why_unfamiliar) == {"subject has a category that training lacked"}


@both_learners
def test_later_dates(learner):
    frame = table(600).assign(day=pd.date_range("2022", periods=600))
    frame["y"] += 0.05 * np.arange(600)
    model = fit(frame[:400], learner)
    assert coverage(model, frame[400:]) > 0.8 and model.assess(frame[400:]).unfamiliar.all()


@pytest.mark.parametrize("learner", [None, FOREST, {"learner": "mlp", "folds": 2, "epochs": 30}], ids=str)
def test_blank_columns_and_values_far_outside(learner):
    model = fit(TRAIN, learner)
    for blank in ({"a": np.nan}, {"a": np.nan, "b": None}):
        assert 0.85 < coverage(model, NEW.assign(**blank)) < 0.96
    assert set(model.assess(NEW.assign(a=np.nan)).why_unfamiliar) == {"a is blank"}
    usual, idle = (model.assess(rows)["std"].mean() for rows in (NEW, NEW.assign(c=np.nan)))
    assert idle < 1.15 * usual
    for column in "ac":
        far = model.assess(NEW.assign(**{column: 1e6 * (1 + NEW[column].abs())}))
        assert far.unfamiliar.all() and (far["std"] >= TRAIN.y.std(ddof=0)).all()


def test_older_concrete_than_any_in_training(shared_data):
    frame = pd.read_csv(shared_data / "uci" / "concrete.csv")
    frame = frame.set_axis([*frame.columns[:-2], "age", "y"], axis=1)
    model, older = fit(frame[frame.age <= 28], None), frame[frame.age > 28]
    assert coverage(model, older) > 0.85 and model.assess(older).unfamiliar.all()


def test_a_modality_that_training_always_had_is_missed():
    model = fit(TRAIN, modalities={"first": ["a"], "second": ["b", "c"]})
    assert set(model.assess(NEW.assign(a=np.nan)).why_unfamiliar) == {"it lacks the modality first"}


def test_usual_blanks_are_familiar_and_an_unusual_pair_of_values_is_not():
    train = TRAIN.assign(b=TRAIN.b.mask(TRAIN.index % 4 == 0), c=TRAIN.a + 0.05 * TRAIN.c)
    model = fit(train)
    assert model.assess(NEW.assign(b=np.nan, c=NEW.a)).unfamiliar.mean() < 0.05
    assert model.assess(NEW.assign(c=-NEW.a)[NEW.a.abs() > 1]).unfamiliar.all()


@both_learners
@pytest.mark.parametrize("times", [1000, 10, -1])
def test_a_wild_target_is_named_and_resisted(learner, times, caplog):
    clean, new = (own.assign(y=own.y + 50) for own in (TRAIN, NEW))
    typo = fit(clean.assign(y=clean.y.mask(clean.index == 6, clean.y * times)), learner)
    assert rmse(typo, new) < 1.2 * rmse(fit(clean, learner), new) and "Leaving out row 7 (" in caplog.text


def test_heavy_tails_and_rare_kinds_of_row_are_not_wild():
    random, nothing = np.random.default_rng(0), pd.DataFrame(index=range(300))
    flagged = [screening.wild_targets(random.lognormal(0, 1.5, 300), nothing).any() for _ in range(200)]
    assert np.mean(flagged) <= 0.02
    kind = np.where(TRAIN.index < 4, "palace", "flat")
    y = (50 + TRAIN.y.to_numpy()) * np.where(kind == "palace", 100, 1)
    assert screening.wild_targets(y, TRAIN[["a", "b"]]).sum() == 4
    assert not screening.wild_targets(y, TRAIN[["a", "b"]].assign(kind=kind)).any()


@both_learners
def test_prices_get_no_negative_bound_and_longer_upper_tails(learner):
    train, new = (own.assign(y=np.exp(own.a / 2 + own.y - 3 * own.a - 2 * own.b)) for own in (TRAIN, NEW))
    model = fit(train, learner)
    found = model.assess(new)
    assert found.low.min() >= 0 and coverage(model, new) > 0.85
    assert np.mean(found.high - found.prediction) > 1.5 * np.mean(found.prediction - found.low)


def test_ratings_stay_on_their_scale():
    low, high = fit(TRAIN.assign(y=(3 + TRAIN.y / 2).round().clip(1, 5))).predict_interval(NEW, 0.99)
    assert (low.min(), high.max()) == (1, 5)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 3)), min_size=2), st.randoms())
def test_copies_lose_no_weight_and_order_is_of_no_account(pairs, random):
    def kept(rows):
        values, weights = np.array(rows, float).T
        places, summed = screening.without_copies(
            pd.DataFrame({"a": values, "b": -values}), values, weights, False
        )
        return values[places].tolist(), summed.sum()

    assert kept(pairs) == kept(random.sample(pairs, len(pairs)))
    assert kept(pairs)[1] == sum(weight for _, weight in pairs)
