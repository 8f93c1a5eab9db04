"""Labels and texts as users hold them, and scikit-learn's tools."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MultiLabelBinarizer
from tiny import messages

from lora_ens import LoraEnsembleClassifier as Classifier
from lora_ens import LoraEnsError

TEXTS, LABELS = messages(0, 90)
NEW, TRUE = messages(1, 90)


@pytest.mark.parametrize(
    "classes", [(1, 2, 10), (0.5, 1.5, 2.5), ("Bär", "a", "b"), ("x", 1, 2.5), (False, True, True)], ids=str
)
def test_labels_come_back_as_they_were_given(bert, classes, tmp_path):
    by_name = dict(zip(("low", "mid", "top"), classes))
    Classifier(bert, 3).fit(TEXTS, list(map(by_name.get, LABELS))).save_pretrained(tmp_path)
    model = Classifier.from_pretrained(tmp_path)
    order = list(dict.fromkeys(map(by_name.get, LABELS) if "x" in classes else classes))
    assert list(map(repr, model.classes_.tolist())) == list(map(repr, order))
    assert (model.predict(NEW) == model.classes_[model.predict_proba(NEW).argmax(axis=1)]).all()
    assert model.score(NEW, list(map(by_name.get, TRUE))) > 0.9


def two_topics(seed):
    (first, a), (second, b) = messages(seed, 200), messages(seed + 1, 200)
    return [f"{x} {y}" for x, y in zip(first, second)], [sorted({x, y}) for x, y in zip(a, b)]


def test_several_labels_as_lists_or_as_a_matrix(bert):
    (texts, labels), (new, true) = two_topics(0), two_topics(2)
    lists = Classifier(bert, 4).fit(texts, labels)
    assert lists.score(new, true) > 0.75 and {1, 2} <= set(map(len, lists.predict(new)))
    assert abs(np.mean([own.confidence for own in lists.assess(new)]) - lists.score(new, true)) < 0.12
    assert np.mean([{*own} <= {*found} for own, found in zip(true, lists.predict_set(new, 0.9))]) > 0.85
    binarizer = MultiLabelBinarizer().fit(labels)
    matrix = Classifier(bert, 4).fit(texts, binarizer.transform(labels))
    assert (matrix.predict(new) == binarizer.transform(lists.predict(new))).mean() > 0.93


def test_columns_are_found_by_name_and_all_are_read(bert):
    def frame(texts, seed):
        return pd.DataFrame({"subject": [own[:3] for own in messages(seed, 90)[0]], "body": texts})

    model, new = Classifier(bert, 3).fit(frame(TEXTS, 5), LABELS), frame(NEW, 6)
    assert model.score(new, TRUE) > 0.85
    shuffled = new[["body", "subject"]].rename(columns=str.upper).assign(id=1)
    np.testing.assert_array_equal(model.predict_proba(shuffled), model.predict_proba(new))
    assert not np.allclose(model.predict_proba(new.assign(subject=None)), model.predict_proba(new))
    with pytest.raises(LoraEnsError, match="no column 'subject'"):
        model.predict(new[["body"]])


def test_weights_move_the_decision_and_a_row_of_weight_zero_teaches_nothing(bert):
    coin = np.random.default_rng(0).random(90) < 0.5
    for model in (
        Classifier(bert, 3, class_weight={True: 50}).fit(TEXTS, coin),
        Classifier(bert, 3).fit(TEXTS, coin, sample_weight=np.where(coin, 50, 1)),
    ):
        assert model.predict(NEW).mean() > Classifier(bert, 3).fit(TEXTS, coin).predict(NEW).mean() + 0.1
    wrong, weights = messages(2, 200)[0], [1] * 90 + [0] * 200
    assert Classifier(bert, 3).fit(TEXTS + wrong, LABELS + ["low"] * 200, weights).score(NEW, TRUE) > 0.9


def test_a_class_of_one_row_is_learned(bert):
    model = Classifier(bert).fit([*TEXTS, "xyz zyx xxy yzz"], [*LABELS, "7"])
    assert model.predict(["zyx xyz yzz xxy"]).tolist() == ["7"]


def test_scikit_learns_tools(bert):
    pipeline = make_pipeline(FunctionTransformer(np.char.lower), Classifier(bert, 2))
    assert cross_val_score(pipeline, np.char.upper(TEXTS), LABELS, cv=2, scoring="roc_auc_ovr").min() > 0.9
    search = GridSearchCV(
        Classifier(bert, 2), {"rank": [1, 2]}, cv=2, scoring="neg_log_loss", error_score="raise"
    )
    assert search.fit(pd.DataFrame({"text": TEXTS}), LABELS).best_estimator_.score(NEW, TRUE) > 0.9
    assert search.predict([]).shape == (0,)
    with pytest.raises(NotFittedError):
        Classifier().predict(NEW)


@pytest.mark.parametrize(
    ("texts", "labels", "settings", "message"),
    [
        ("one text", LABELS, {}, "come as a list"),
        ([*TEXTS[1:], " "], LABELS, {}, "Row 90 has no text"),
        (["a" * 40_000, *TEXTS[1:]], LABELS, {}, "row 1 has over 32,768 tokens"),
        (TEXTS, LABELS[1:], {}, "90 texts and 89 labels"),
        (TEXTS, [np.nan, *LABELS[1:]], {}, "Row 1 has an empty label"),
        (TEXTS, ["one"] * 90, {}, "from 2 to 1,000 different labels"),
        (["a", "b"] * 45, LABELS, {}, "2 different texts"),
        (TEXTS, LABELS, {"members": 1}, "members is 1"),
        (TEXTS, LABELS, {"first_block": 3}, "first_block is 3"),
        (TEXTS, LABELS, {"class_weight": {"lwo": 2}}, "class_weight names 'lwo'"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_bad_input_names_its_cause(bert, texts, labels, settings, message):
    with pytest.raises(LoraEnsError, match=message):
        Classifier(bert, **settings).fit(texts, labels)
