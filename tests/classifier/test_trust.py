"""What is learned from held-out rows holds on new ones."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score
from tiny import messages

from lora_ens import LoraEnsembleClassifier as Classifier
from lora_ens.classifier.calibration import Calibration
from lora_ens.classifier.committee import Scores
from lora_ens.confidence.abstention import TargetOutOfReach
from lora_ens.confidence.centroids import Centroids
from lora_ens.confidence.scaling import Scaling


def graded(seed, count):
    """Texts that mix two classes' letters, and whose labels are as doubtful."""
    random = np.random.default_rng(seed)
    share = random.random(count)
    letters = random.choice(4, (count, 12)) + 4 * (random.random((count, 12)) < share[:, None])
    return ["".join("abcdefgh"[n] for n in row) for row in letters], random.random(count) < share.round(
        1
    ) ** 2


@pytest.fixture(scope="module")
def model(bert):
    return Classifier(bert, 5, epochs=2).fit(*graded(0, 600))


def test_probabilities_and_sets_hold_on_new_rows(model):
    texts, labels = graded(1, 1500)
    sure = model.predict_proba(texts).max(axis=1)
    for rows in (sure < np.median(sure), sure >= np.median(sure)):
        assert sure[rows].mean() == pytest.approx((model.predict(texts) == labels)[rows].mean(), abs=0.06)
    for level in (0.85, 0.95):
        covered = [label in own for label, own in zip(labels, model.predict_set(texts, level))]
        assert np.mean(covered) == pytest.approx(level, abs=0.035)


def test_a_threshold_from_the_training_rows_keeps_its_promise(bert):
    kept = []
    for seed in range(5):
        model = Classifier(bert, 5, epochs=1).fit(*graded(seed, 500)).calibrate(max_error=0.15)
        texts, labels = graded(100 + seed, 800)
        wrong = [own.answer != label for own, label in zip(model.assess(texts), labels) if not own.abstain]
        assert len(wrong) > 80 and model.score(texts, labels) < 0.83
        kept.append(np.mean(wrong) <= 0.15)
    assert sum(kept) >= 4


def test_rows_that_were_learned_by_heart_prove_nothing(bert):
    texts, labels = messages(0, 24, noise=1)
    model = Classifier(bert, 8, epochs=30, learning_rate=0.01).fit(texts * 3, labels * 3)
    assert model.score(texts, labels) > 0.9
    assert np.mean([own.confidence for own in model.assess(messages(1, 50)[0])]) < 0.6
    with pytest.raises(TargetOutOfReach):
        model.calibrate(texts, labels, max_error=0.2)


def test_answers_to_one_question_are_held_out_together(bert):
    questions, labels = messages(0, 60, noise=1)
    frame = pd.DataFrame({"question": questions * 4, "answer": np.repeat(list("1234"), 60)})
    assert len(Classifier(bert, 4, epochs=10).fit(frame, labels * 4).label_issues()) > 0.45 * len(frame)


def test_calibrating_on_noisier_rows_lowers_confidence(bert):
    model, (texts, labels) = Classifier(bert, 3).fit(*messages(0, 90)), messages(1, 300, noise=0.6)
    assert model.predict_proba(texts).max(axis=1).mean() > 0.9 and model.predict_proba(texts).max() < 1
    assert model.calibrate(texts, labels).predict_proba(texts).max(axis=1).mean() == pytest.approx(
        0.6, abs=0.08
    )


def test_unfamiliar_text_abstains_by_default(model):
    assert np.mean([own.abstain for own in model.assess(graded(1, 500)[0])]) < 0.07
    for own in model.assess(["xyz zzy 99", "qqqq"]):
        assert own.unfamiliar and own.abstain and own.novelty > 0.97 and own.confidence < 0.5


def test_wrong_labels_come_first(bert):
    texts, labels = messages(0, 150)
    given = [
        {"low": "mid", "mid": "top", "top": "low"}[own] if n % 25 == 0 else own
        for n, own in enumerate(labels)
    ]
    issues = Classifier(bert, 5).fit(texts, given).label_issues()[:6]
    assert sorted(own[:3] for own in issues) == [(n, given[n], labels[n]) for n in range(0, 150, 25)]


def test_the_word_that_decides_is_named(bert):
    words = Classifier(bert, 3).fit(*messages(0, 90)).explain("mnm abcd nmn")
    assert [word for word, _ in words] == ["mnm", "abcd", "nmn"] and max(words, key=lambda own: own[1])[
        0
    ] == "abcd"


def test_select_takes_doubtful_rows_that_are_new(model):
    pool = graded(0, 600)[0] + graded(1, 200)[0] * 2
    picked, doubt = model.select(pool, 15), 1 - np.array([own.confidence for own in model.assess(pool)])
    assert len({pool[row] for row in picked}) == 15 and min(picked) >= 600
    assert doubt[picked].mean() > doubt.mean()


@pytest.mark.parametrize("several", [False, True])
def test_scaling_finds_the_temperature(several):
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, (5000, 4))
    true = Scaling(several, 0.5, -1.0 * several)
    draws = random.random(logits.shape)
    first = np.eye(4, dtype=bool)[(true(logits).cumsum(axis=1) > draws[:, :1]).argmax(axis=1)]
    found, _ = Scaling.fit(logits, draws < true(logits) if several else first, np.ones(5000), several)
    assert found == pytest.approx(true, abs=0.05)


def test_a_point_between_the_topics_of_one_class_is_far():
    points = np.random.default_rng(0).normal(0, 0.1, (1, 60, 8)) + np.eye(8)[np.arange(60) % 2]
    centroids = Centroids.fit(points, np.ones((60, 1), bool), np.ones((1, 60), bool))
    assert centroids.distances(points.mean(axis=1, keepdims=True)) > np.median(centroids.distances(points))


def test_a_step_along_a_clusters_spread_is_nearer_than_one_across_it():
    points = np.random.default_rng(0).normal(size=(1, 12, 8)) * [1, *[0.1] * 7]
    centroids = Centroids.fit(points, np.ones((12, 1), bool), np.ones((1, 12), bool))
    [[along, across]] = centroids.distances(centroids.centre + 3 * centroids.scale * np.eye(8)[None, :2])
    assert along < across / 2 and across == pytest.approx(3, abs=0.1)
    assert not Centroids.fit(points[:, :3], np.ones((3, 1), bool), np.ones((1, 3), bool)).axes.any()


def test_a_rare_label_gets_a_cut_off_of_its_own():
    random = np.random.default_rng(0)
    logits = random.normal(size=(8000, 3)) * [3, 3, 1] - [0, 0, 3.5]
    truth = random.random(logits.shape) < expit(logits)
    known, new = Scores(logits[:4000], random.random(4000)), Scores(logits[4000:], np.zeros(4000))
    calibration = Calibration.fit(known, truth[:4000], np.ones(4000), np.arange(4000), several=True)
    common, _, rare = f1_score(truth[4000:], calibration(new).chosen, average=None)
    assert common > 0.8 and rare > 0.15
