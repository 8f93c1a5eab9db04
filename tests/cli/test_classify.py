"""Every command, with a classifier."""

import json
from pathlib import Path

import pandas as pd
import pytest
import uvicorn
from fastapi.testclient import TestClient
from tiny import messages

from lora_ens import LoraEnsembleClassifier, LoraEnsError
from lora_ens.cli.classification import TextTable
from lora_ens.data import Columns


def table(seed, count=90, noise=0.0):
    return pd.DataFrame(dict(zip(("Text", "Team"), messages(seed, count, noise))))


@pytest.fixture
def classify(cli, bert):
    table(0).to_csv("old.csv", sep=";")
    table(1, noise=0.2).to_csv("new.csv", index=False)
    return lambda flags="": cli(
        f"classify old.csv --out m --answer_column team --members 3 --backbone {bert} {flags}"
    )


def test_from_a_table_to_a_report(cli, classify):
    assert classify("--json")["held_out_accuracy"] > 0.9
    assert cli("calibrate m old.csv --max_error 0.2 --json")["threshold"]["max_error"] == 0.2
    expected = LoraEnsembleClassifier.from_pretrained("m").assess(table(1).Text)
    for _ in range(2):
        cli("predict m new.csv --out out.jsonl")
    written = pd.read_json("out.jsonl", lines=True)
    assert written.answer.tolist() == [own.answer for own in expected]
    assert written.confidence.tolist() == pytest.approx([own.confidence for own in expected])
    shown = cli("ask m 'mnm abcd'")
    assert "low" in shown.splitlines()[0] and "Words       'abcd' +0." in shown
    assert len(cli("select m new.csv --k 5 --json")["rows"]) == len(pd.read_csv("selected.csv")) == 5

    pd.concat([table(1, noise=0.2), pd.DataFrame({"Text": ["abc"], "Team": ["<b>new"]})]).to_csv("odd.csv")
    figures, page = cli("eval m odd.csv --json"), Path("reports/m/report.html").read_text()
    assert figures["accuracy"] == pytest.approx((written.answer == written.Team).sum() / 91)
    assert figures["unknown_labels"] == 1 and "&lt;b&gt;new" in page and "<b>new" not in page
    order = [page.index(own) for own in ("It gets", "By class", "Commonest confusions", "Most confident")]
    assert order == sorted(order)


def test_mistakes_are_named_and_nothing_is_replaced(cli, classify):
    classify()
    for line, message in {
        "classify old.csv --out m --answer_column team": "already holds a classifier",
        "classify old.csv --out qa --answer_column team --overwrite": "already holds an ensemble",
        "classify old.csv": "no column 'label'",
        "classify old.csv --text_columns titel": "no column 'titel'",
        "train qa.csv --out m --overwrite": "already holds a classifier",
        "ask m abc --temperature 1": "does not take --temperature",
        "ask m abc --context abc": "would not read the context",
        "predict m new.csv --out old.csv": "not an earlier output",
    }.items():
        with pytest.raises(SystemExit, match=message):
            cli(line)


def test_two_columns_and_weights(cli, classify):
    table(0).assign(title="mn", share=2).to_csv("old.csv")
    classify("--text_columns title,text --weights share")
    [expected] = LoraEnsembleClassifier.from_pretrained("m").assess([{"text": "efg", "title": "mn"}])
    assert cli("ask m efg --context mn --json")["choices"] == expected.choices
    with pytest.raises(SystemExit, match="no column 'title'"):
        cli("predict m new.csv")


def test_it_is_served_beside_an_ensemble(cli, classify, monkeypatch):
    classify()
    apps = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, _: apps.append(server.config.app))
    cli("serve m --also qa --port 0")
    with TestClient(apps[0], base_url="http://localhost") as client:
        first, foreign = client.post("/predict", json={"prompts": [table(1).Text[0], "xyz"]}).json()[
            "predictions"
        ]
        assert (first["answer"], first["abstain"], foreign["abstain"]) == (table(1).Team[0], False, True)
        assert client.post("/predict", json={"prompts": ["a"], "choices": ["a", "b"]}).status_code == 422
        assert [own["name"] for own in client.get("/ensembles").json()] == ["m", "qa"]


def test_the_hub_gets_neither_paths_nor_training_labels(cli, classify, api, bert):
    classify("--push_to_hub me/qa")
    assert cli(f"ask me/qa abc --backbone {bert} --json") == cli("ask m abc --json")
    assert not any(Path(bert).name.encode() in own.read_bytes() for own in Path("hub").rglob("*.*"))
    with pytest.raises(LoraEnsError, match="no training labels"):
        LoraEnsembleClassifier.from_pretrained("me/qa", backbone=bert).label_issues()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["joy", "Joy ", "joy", "fear"], ["joy", "joy", "joy", "fear"]),
        (["joy", "fear", "joy; fear", "joy;awe"], [["joy"], ["fear"], ["joy", "fear"], ["joy", "awe"]]),
        (['["joy"]', "['joy', 'no']", "[]", "fear"], [["joy"], ["joy", "no"], [], ["fear"]]),
        (["Home, Garden", "Home", "[other]", "1.10"], ["Home, Garden", "Home", "[other]", "1.10"]),
    ],
)
def test_labels_as_people_type_them(cells, expected, tmp_path):
    pd.DataFrame({"text": list("abcd"), "Labels": cells}).to_csv(tmp_path / "t.csv")
    assert TextTable(str(tmp_path / "t.csv"), Columns()).labels() == expected


def test_a_files_labels_meet_classes_of_any_type(tmp_path):
    rows = [{"text": "a", "label": own} for own in (1.0, "10", "TRUE", 3)]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    assert TextTable(str(tmp_path / "t.json"), Columns()).labels([1, 10]) == [1, 10, "TRUE", "3"]
    assert TextTable(str(tmp_path / "t.json"), Columns()).labels([False, True])[2] is True
