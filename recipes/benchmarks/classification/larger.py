"""Thousands of rows: several labels a row, and judging another model's answers."""

import time

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from benchmarks.classification import peers
from benchmarks.classification.plan import ClassifierRun
from lora_ens.evaluation import metrics
from lora_ens.evaluation.table import Cell, Table


def emotions(plan: ClassifierRun, name: str) -> Table:
    (train, test), began = (plan.read(f"{name}/{part}") for part in ("train", "test")), time.perf_counter()
    model = plan.ours().fit(train.text, train.labels)
    seconds, binarizer = time.perf_counter() - began, MultiLabelBinarizer().fit(train.labels)
    truth, chosen = map(binarizer.transform, (test.labels, model.predict(test.text)))
    found = [f"{f1_score(truth, chosen, average=own):.3f}" for own in ("micro", "macro")]
    return Table(
        name, f"{len(train):,} rows.", ["micro F1", "macro F1", "fit"], [[*found, f"{seconds:.0f} s"]]
    )


def judged(plan: ClassifierRun, name: str) -> Table:
    (train, test), began = (plan.read(f"{name}/{part}") for part in ("train", "test")), time.perf_counter()
    model = plan.ours().fit(train[["prompt", "answer"]], train.correct)
    seconds, words = time.perf_counter() - began, TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    head = peers.logistic(words.fit_transform(train.answer), train.correct)
    found = {
        "lora-ens": model.predict_proba(test),
        "TF-IDF": head.predict_proba(words.transform(test.answer)),
    }
    rows: list[list[Cell]] = [
        [
            label,
            f"{metrics.auroc(own[:, 1], test.correct):.3f}",
            f"{metrics.ece(own.max(axis=1), np.equal(own.argmax(axis=1), test.correct)):.3f}",
        ]
        for label, own in found.items()
    ]
    return Table(name, f"{len(train):,} rows, fitted in {seconds:.0f} s.", ["", "AUROC", "ECE"], rows)
