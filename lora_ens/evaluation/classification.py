"""A classifier on labelled rows: a verdict, figures by class, confusions and confident mistakes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import f1_score, precision_recall_fscore_support

from lora_ens.classifier.model import LoraEnsembleClassifier
from lora_ens.classifier.records import abstentions
from lora_ens.evaluation import figures, metrics
from lora_ens.evaluation.page import write_page
from lora_ens.evaluation.table import Cell, Table

SHOWN, SHOWN_CHARACTERS = 15, 300
BELIEVABLE_GAP = 0.05  # between mean confidence and accuracy


class Graded:
    def __init__(
        self, model: LoraEnsembleClassifier, texts: Sequence[Sequence[str]], given: list[Any]
    ) -> None:
        self.texts, self.given, self.labels = texts, given, model.fitted_.labels
        self.rows = model.checked(texts, given)
        self.decided = model.fitted_.calibration(self.rows.scores)
        self.right, self.answers = self.rows.right(self.decided), self.labels.answers(self.decided.chosen)
        self.accepted = ~abstentions(self.decided, model.threshold)

    def figures(self) -> dict[str, Any]:
        truth, (_, chosen, confidence, *_) = self.rows.truth, self.decided
        return {
            "examples": len(truth),
            "accuracy": float(self.right.mean()),
            "commonest": max(Counter(map(repr, self.given)).values()) / len(truth),
            "micro_f1": f1_score(truth, chosen, average="micro", zero_division=0),
            "macro_f1": float(np.nanmean(f1_score(truth, chosen, average=None, zero_division=np.nan))),
            "mean_confidence": float(confidence.mean()),
            "ece": float(metrics.ece(confidence, self.right)),
            "aurc": float(metrics.aurc(confidence, self.right)),
            "abstained": float(1 - self.accepted.mean()),
            "error_if_accepted": float(1 - self.right[self.accepted].mean()) if self.accepted.any() else None,
            "unknown_labels": int(self.rows.foreign.sum()),
            "trained_on": int(self.rows.trained.sum()),
        }

    def verdict(self) -> str:
        own = self.figures()
        gap = own["mean_confidence"] - own["accuracy"]
        judgement = "about right" if abs(gap) <= BELIEVABLE_GAP else "too high" if gap > 0 else "too low"
        sentences = [
            "It gets {accuracy:.1%} of {examples:,} rows right; always giving the commonest answer would get "
            "{commonest:.1%}. Its macro F1 is {macro_f1:.2f}.",
            "Its confidence is {judgement}: {mean_confidence:.1%} on average, with an ECE of {ece:.3f}.",
            "It abstains on {abstained:.1%} of the rows.",
            "Of the answers that it accepts, {error_if_accepted:.1%} are wrong." * bool(self.accepted.any()),
            "{unknown_labels:,} rows have a label that it never learned." * bool(own["unknown_labels"]),
            "{trained_on:,} rows were trained on, so each is judged by the member that left it out."
            * bool(own["trained_on"]),
        ]
        return " ".join(filter(None, sentences)).format(judgement=judgement, **own)

    def by_class(self) -> Table:
        *shares, counts = precision_recall_fscore_support(
            self.rows.truth, self.decided.chosen, average=None, zero_division=0
        )
        rows: list[list[Cell]] = [
            [str(self.labels.classes[n]), int(counts[n]), *(f"{own[n]:.2f}" for own in shares)]
            for n in np.argsort(shares[-1], kind="stable")
            if counts[n] or self.decided.chosen[:, n].any()
        ]
        return Table("By class", "The weakest first.", ["label", "rows", "precision", "recall", "F1"], rows)

    def confusions(self) -> Table:
        pairs = Counter((_shown(self.given[n]), _shown(self.answers[n])) for n in np.flatnonzero(~self.right))
        rows: list[list[Cell]] = [[*pair, count] for pair, count in pairs.most_common(SHOWN)]
        note = "Two labels that are often confused may need clearer examples, or to be one."
        return Table("Commonest confusions", note, ["label", "answer", "rows"], rows)

    def mistakes(self) -> Table:
        confidence = self.decided.confidence
        wrong = [n for n in np.argsort(-confidence, kind="stable").tolist() if not self.right[n]][:SHOWN]
        rows: list[list[Cell]] = [
            [
                n + 1,
                " | ".join(self.texts[n])[:SHOWN_CHARACTERS],
                *map(_shown, (self.given[n], self.answers[n])),
                f"{confidence[n]:.2f}",
            ]
            for n in wrong
        ]
        header = ["row", "text", "label", "answer", "confidence"]
        return Table("Most confident mistakes", "Some may be mistakes in the labels.", header, rows)

    def write(self, folder: Path, title: str) -> Path:
        return write_page(
            folder,
            title=title,
            intro=self.verdict(),
            figures={
                "trust": figures.trust_of({"ensemble": [(self.decided.confidence, self.right)]}, "confidence")
            },
            tables=[self.by_class(), self.confusions(), self.mistakes()],
        )


def _shown(answer: Any) -> str:
    return ", ".join(sorted(map(str, answer))) or "none" if isinstance(answer, list) else str(answer)
