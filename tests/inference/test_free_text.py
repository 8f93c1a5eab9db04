"""Answers that are judged by meaning, and sentence by sentence."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from tiny import serving
from transformers import AutoModelForSequenceClassification

from lora_ens import LoraEnsemble, Prediction
from lora_ens.cli import main
from lora_ens.data import entailment
from lora_ens.data.matching import matcher, supports
from lora_ens.evaluation.grading import evaluate_examples
from lora_ens.evaluation.report import publish
from lora_ens.inference.free_text import semantic_entropy

FILLER = "The weather stayed mild, and the trains ran as usual. " * 60


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("The refund takes five days.", "It takes 5 days to get your refund.", True),
        ("a doctor", "physician", True),
        ("It is safe to eat.", "It is not safe to eat.", False),
        ("1843", "1844", False),
        ("The dog bit the man.", "The man bit the dog.", False),
        ("Ada built the mill.", "Ada built the mill. It burned down in 1901.", False),
        ("Der Zug ist spät.", "Der Zug ist pünktlich.", False),
        (FILLER + "Take 5 mg.", FILLER + "Take 50 mg.", False),
        ("", "Paris", False),
    ],
    ids=range(9),
)
def test_answers_are_the_same_if_each_entails_the_other(answer, gold, expected):
    same = matcher("semantic")
    assert same(answer, gold) is same(gold, answer) is expected


def test_a_sentence_is_supported_by_any_part_of_a_long_text():
    same, text = matcher("semantic"), FILLER + "Ada Hart built the mill in 1843."
    assert supports(same, text, "The mill was built by Ada Hart.")
    assert not supports(same, text, "The mill was built by Tom Reyes.")


def test_keeping_the_projected_positions_changes_no_logit():
    tokenizer, ours = entailment.load()
    plain = AutoModelForSequenceClassification.from_pretrained(entailment.MODEL).requires_grad_(False)
    for pair in (("It rains.", "It is wet."), ("It snows.", "It is hot.")):
        inputs = tokenizer(*pair, return_tensors="pt")
        np.testing.assert_allclose(ours(**inputs).logits, plain(**inputs).logits, atol=1e-5)


def test_semantic_entropy_counts_meanings_and_not_wordings():
    def entropy(*answers):
        drafts = [SimpleNamespace(answer=own, measures={"token_log_likelihood": -1}) for own in answers]
        return semantic_entropy(drafts, matcher("semantic"))

    assert entropy("a doctor", "physician") == pytest.approx(0)
    assert entropy("a doctor", "physician", "a baker", "a baker") == pytest.approx(math.log(2))


def two_sentences(start, end):
    """The first sentence is always the same, and the second is a toss-up."""
    tosses = np.random.default_rng(start).choice(["P", "Q"], end - start)
    return [{"prompt": str(n), "answer": f"Ok. {own}!"} for n, own in zip(range(start, end), tosses)]


@pytest.fixture(scope="module")
def writer(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    LoraEnsemble(llama, 2).fit(two_sentences(0, 300), epochs=2, learning_rate=0.02).save_pretrained(folder)
    return folder


def test_each_sentence_has_its_own_confidence(writer):
    found = LoraEnsemble.from_pretrained(writer).predict(two_sentences(300, 320))
    assert all("".join(own.text for own in p.sentences) == p.answer for p in found)
    first, second = np.median([[own.confidence for own in p.sentences] for p in found], axis=0)
    assert first > 0.85 and 0.3 < second < 0.7
    assert Prediction.from_dict(found[0].as_dict()).sentences == found[0].sentences


def test_ask_the_report_and_the_server_show_the_doubtful_sentence(writer, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    ensemble = LoraEnsemble.from_pretrained(writer)
    [p] = ensemble.predict(examples := ensemble.untrained(two_sentences(301, 302)))
    main(["ask", str(writer), "301"])
    assert f"\x1b[30;43m{p.sentences[1].text}" in (printed := capsys.readouterr().out)
    assert "43mOk" not in printed
    page = publish(evaluate_examples(ensemble, examples, "toy", {}), tmp_path, quiet=True).read_text()
    assert f'title="{p.sentences[1].confidence:.3f}"' in page and ">Ok. </span>" in page
    with serving({"writer": str(writer)}, settings={}) as client:
        [served] = client.post("/predict", json={"prompts": ["301"]}).json()["predictions"]
    assert [own["text"] for own in served["sentences"]] == [own.text for own in p.sentences]


def test_predict_writes_the_sentences_and_may_replace_its_own_output(writer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(two_sentences(301, 303)).to_csv("in.csv", index=False)
    for _ in range(2):
        main(["predict", str(writer), "in.csv", "--out", "out.csv"])
    assert json.loads(pd.read_csv("out.csv").sentences[0])[0]["text"] == "Ok. "


def test_a_semantic_ensemble_is_calibrated_on_semantic_entropy_and_saved(writer, tmp_path):
    ensemble = LoraEnsemble.from_pretrained(writer, match="semantic").calibrate(two_sentences(400, 500))
    ensemble.save_pretrained(tmp_path)
    [p] = (loaded := LoraEnsemble.from_pretrained(tmp_path)).predict(["7"])
    assert "semantic_entropy" in loaded._manifest.calibration.ensemble.weights
    assert p.confidence is not None and p.measures["semantic_entropy"] >= 0
