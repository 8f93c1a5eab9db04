"""Several targets, ignored columns, weights and reports, from the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def houses(cli):
    area, age, noise = np.random.default_rng(0).uniform(1, 9, (3, 150)).round(2)
    frame = pd.DataFrame(
        {"area": area, "age": age, "heat": 3 * area + noise / 9, "cool": age - area + noise / 9}
    )
    frame.to_excel("t.xlsx", index=False)
    return frame


def test_another_target_is_listed_as_a_feature_and_can_be_left_out(cli, houses):
    assert "cool" in cli("boost t.xlsx --target heat --out model").partition("Features, by importance")[2]
    record = cli("boost t.xlsx --target heat --ignore Cool --weights age --out model --overwrite --json")
    assert record["importances"] == {"area": 1}


def test_two_targets_from_fit_to_report(cli, houses):
    record = cli("boost t.xlsx --target [heat,cool] --out model --report report --json")
    assert all(own["rmse"] < 0.2 * own["rmse_of_mean"] for own in record["targets"].values())
    page = Path(record["report"]).read_text()
    assert "Coverage by level" in page and "Features used" in page and Path("report/predictions.png").exists()
    pd.DataFrame({"area": [5, 500], "age": 3}).to_csv("new.csv", index=False)
    for _ in range(2):  # it knows its own output
        assert cli("predict model new.csv --out out.csv --json")["unfamiliar"] == 1
    out = pd.read_csv("out.csv")
    assert [out.heat_prediction[0], out.cool_prediction[0]] == pytest.approx([15.5, -1.5], abs=0.6)
    assert out.why_unfamiliar[1] == "area is beyond its training range"
    record = cli("eval model t.xlsx --target cool --out checked --json")
    assert record["rmse"] < 0.5 and "Coverage by level" in Path(record["report"]).read_text()


def test_a_wild_target_is_numbered_as_in_the_file(cli, houses, caplog):
    houses.loc[[2, 9], "heat"] = np.nan, 9000
    houses.to_csv("t.csv", index=False)
    cli("boost t.csv --target heat --out model")
    assert "row 10 (9000)" in caplog.text
