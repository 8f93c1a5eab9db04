"""Ten rows a class, on Banking77 and CLINC150."""

import time
from statistics import median
from timeit import timeit
from typing import Any

import numpy as np
from sklearn.model_selection import cross_val_predict

from benchmarks.classification import peers
from benchmarks.classification.plan import ClassifierRun
from lora_ens.data import stream
from lora_ens.evaluation import metrics
from lora_ens.evaluation.table import Cell, Table

LEVEL, FLIPPED, MAX_ERROR = 0.95, 0.05, 0.05
FIRST_ROWS, MORE_ROWS, POOL_ROWS, TEST_ROWS = 150, 200, 2000, 770


def _row(name: str, probabilities: Any, truth: Any, doubt: Any, seconds: float) -> list[Cell]:
    """Rows past those of `truth` are out of scope."""
    known, foreign = probabilities[: len(truth)], np.arange(len(probabilities)) >= len(truth)
    right, sure = known.argmax(axis=1) == truth, known.max(axis=1)
    found = right.mean(), metrics.ece(sure, right), metrics.aurc(sure, right), metrics.auroc(doubt, foreign)
    return [name, *(f"{own:.4f}" for own in found), f"{seconds:.0f} s"]


def _sets(name: str, sets: Any, truth: Any) -> str:
    covered = sets[np.arange(len(truth)), truth].mean()
    return f"{name} cover {covered:.1%} with {sets.sum(axis=1).mean():.2f} labels."


def ten_a_class(plan: ClassifierRun, name: str) -> Table:
    from mapie.classification import CrossConformalClassifier

    train, test = (plan.read(f"intents/{name}/{part}") for part in ("train_10", "test"))
    texts = [*test.text, *(plan.read("intents/clinc150/oos_test").text if name == "clinc150" else ())]
    y, classes = train.label.factorize(sort=True)
    truth, began = classes.get_indexer(test.label), time.perf_counter()
    model = plan.ours().fit(train.text, train.label)
    seconds, found = time.perf_counter() - began, model.assess(texts)
    probabilities = np.array([list(own.choices.values()) for own in found])
    rows = [_row("lora-ens", probabilities, truth, [own.novelty for own in found], seconds)]
    refused, accepted = np.split(np.array([own.abstain for own in found]), [len(truth)])
    sets = np.array([classes.isin(own) for own in model.predict_set(test.text, LEVEL)])
    least = model.calibrate(max_error=MAX_ERROR).threshold
    kept = [
        own.answer != label
        for own, label in zip(found, test.label)
        if least and not own.abstain and own.confidence >= least.value
    ]
    notes = [
        f"By default it refuses {refused.mean():.1%} of the rows.",
        *([f"It accepts {1 - accepted.mean():.1%} of those out of scope."] if len(accepted) else ()),
        f"At max_error={MAX_ERROR} it answers {len(kept) / len(truth):.1%}, and {np.mean(kept):.1%} wrongly.",
        _sets("Its sets", sets, truth),
    ]

    def on_vectors(label: str, x: Any, new: Any, before: float) -> Any:
        """The peer gets our aids: a tuned head, and the distance to the nearest class's mean."""
        began, head = time.perf_counter(), peers.logistic(x, y)
        means, seconds = (
            np.array([x[y == own].mean(axis=0) for own in head.classes_]),
            time.perf_counter() - began,
        )
        distances = ((means**2).sum(axis=1) - 2 * new @ means.T).min(axis=1)
        rows.append(_row(label, head.predict_proba(new), truth, distances, before + seconds))
        return head

    new, began = peers.embed(plan.backbone, texts), time.perf_counter()
    x = peers.embed(plan.backbone, train.text)
    head = on_vectors("Frozen embeddings", x, new, time.perf_counter() - began)
    mapie = CrossConformalClassifier(head, LEVEL, cv=10).fit_conformalize(x, y)
    notes.append(_sets("MAPIE's", mapie.predict_set(new[: len(truth)])[1][..., 0], truth))
    if plan.setfit:
        began, tuned = time.perf_counter(), peers.setfit(plan.backbone, train)
        seconds, new = time.perf_counter() - began, tuned.encode(texts)
        own = tuned.model_head.predict_proba(new)
        rows.append(_row("SetFit", own, truth, -own.max(axis=1), seconds))
        on_vectors("SetFit, tuned head", tuned.encode(list(train.text)), new, seconds)
    return Table(name, " ".join(notes), ["", "accuracy", "ECE", "AURC", "out-of-scope AUROC", "fit"], rows)


def flipped_labels(plan: ClassifierRun, name: str) -> Table:
    from cleanlab.rank import get_label_quality_scores

    train, random = plan.read("intents/banking77/train_10"), stream(name)
    y, classes = train.label.factorize(sort=True)
    flipped = random.permutation(len(y))[: round(FLIPPED * len(y))]
    y[flipped] = (y[flipped] + random.integers(1, len(classes), len(flipped))) % len(classes)
    x = peers.embed(plan.backbone, train.text)
    held_out = cross_val_predict(peers.logistic(x, y), x, y, cv=5, method="predict_proba")
    ranked = {
        "lora-ens": [own.row for own in plan.ours().fit(train.text, classes[y]).label_issues()],
        "cleanlab": get_label_quality_scores(y, held_out).argsort(),
    }
    rows: list[list[Cell]] = [
        [own, f"{np.isin(found[: len(flipped)], flipped).mean():.3f}"] for own, found in ranked.items()
    ]
    return Table(name, f"Banking77, with {len(flipped)} labels flipped.", ["", "precision of as many"], rows)


def selecting(plan: ClassifierRun, name: str) -> Table:
    train, test = (plan.read(f"intents/banking77/{part}") for part in ("train", "test"))
    test, found = test.sample(TEST_ROWS, random_state=0), []
    for seed in range(plan.seeds):
        first, pool = np.split(stream(name, seed).permutation(len(train))[:POOL_ROWS], [FIRST_ROWS])
        model = plan.ours(seed).fit(train.text[first], train.label[first])
        picks = pool[model.select(train.text[pool], MORE_ROWS)], pool[:MORE_ROWS]
        tables = (train.iloc[np.append(first, own)] for own in picks)
        found.append(
            [plan.ours(seed).fit(own.text, own.label).score(test.text, test.label) for own in tables]
        )
    ours, chance = np.array(found).T
    gain = metrics.Estimate.of(
        metrics.mean(ours - chance, metrics.resamples(list(map(str, range(plan.seeds)))))
    )
    note = f"Accuracy on Banking77 after {FIRST_ROWS} random labels and {MORE_ROWS} more; {plan.seeds} seeds."
    return Table(
        name, note, ["select", "random", "difference"], [[f"{ours.mean():.3f}", f"{chance.mean():.3f}", gain]]
    )


def speed(plan: ClassifierRun, name: str) -> Table:
    train, texts = plan.read("intents/banking77/train_10"), list(plan.read("intents/banking77/test").text)
    model, rows = plan.ours().set_params(epochs=1).fit(train.text, train.label), list[list[Cell]]()
    works = {
        "1 text": (texts[:1], 50),
        "500 texts": (texts[:500], 1),
        "20 of 150 words": ([" ".join(texts[n : n + 14]) for n in range(20)], 1),
    }
    for label, (own, number) in works.items():
        calls = (lambda own=own: model.assess(own)), (lambda own=own: peers.embed(plan.backbone, own))
        ours, plain = np.array([[timeit(call, number=number) / number for call in calls] for _ in range(3)]).T
        rows.append(
            [label, f"{median(ours):.3f} s", f"{median(plain):.3f} s", f"{median(ours / plain):.1f}x"]
        )
    return Table(
        name, "Medians of three paired rounds.", ["", "ten members", "one plain pass", "ratio"], rows
    )
