"""A user's labels, as a matrix of which rows have which class, and back."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lora_ens.confidence import Array
from lora_ens.errors import LoraEnsError, listed
from lora_ens.settings import MAX_CHOICES

Truth = NDArray[np.bool_]  # [rows, classes]
Form = Literal["one", "lists", "indicator"]
_COLLECTIONS = list | tuple | set | frozenset | np.ndarray


def _rows(y: Any) -> tuple[list[list[Any]], Form]:
    if isinstance(y, str | Mapping) or not isinstance(y, Iterable):
        raise LoraEnsError(
            f"The labels are a {type(y).__name__}; they must be a list, with one for each row."
        )
    if getattr(y, "ndim", 1) == 2:
        matrix = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
        if matrix.shape[1] > 1:
            if not np.isin(matrix, (0, 1)).all():
                raise LoraEnsError("A table of labels must hold 0 and 1, in a column for each class.")
            return [np.flatnonzero(row).tolist() for row in matrix], "indicator"
        y = matrix[:, 0]
    given = list(y)
    several = any(isinstance(own, _COLLECTIONS) for own in given)
    rows = [list(own) if isinstance(own, _COLLECTIONS) else [own] for own in given]
    for number, row in enumerate(rows, 1):
        for label in row:
            if isinstance(label, _COLLECTIONS | dict):
                raise LoraEnsError(
                    f"A label of row {number} is a {type(label).__name__}; it must be one value."
                )
            if pd.isna(label) or not str(label).strip():
                raise LoraEnsError(f"Row {number} has an empty label. Fill it in or leave the row out.")
    plain = [[own.item() if isinstance(own, np.generic) else own for own in row] for row in rows]
    return plain, "lists" if several else "one"


@dataclass(frozen=True)
class Labels:
    classes: list[Any]
    form: Form
    name: str | None = None  # of their column

    @classmethod
    def learn(cls, y: Any) -> Self:
        """Sorted, as scikit-learn's metrics expect. Labels that cannot be compared stay as they came."""
        rows, form = _rows(y)
        classes = list(dict.fromkeys(label for row in rows for label in row))
        with suppress(TypeError):
            classes = list(range(y.shape[1])) if form == "indicator" else sorted(classes)
        if not 2 <= len(classes) <= MAX_CHOICES:
            raise LoraEnsError(
                f"There must be from 2 to {MAX_CHOICES:,} different labels, and there are {len(classes):,}: "
                f"{listed(classes)}."
            )
        return cls(classes, form, name if isinstance(name := getattr(y, "name", None), str) else None)

    @property
    def several(self) -> bool:
        return self.form != "one"

    @cached_property
    def array(self) -> np.ndarray:
        kinds = set(map(type, self.classes))
        return np.array(self.classes, None if len(kinds) == 1 and kinds <= {int, float, bool} else object)

    def truth(self, y: Any, count: int) -> tuple[Truth, NDArray[np.bool_]]:
        """With the rows that have a label which is none of the classes."""
        rows, form = _rows(y)
        if len(rows) != count:
            raise LoraEnsError(f"There are {count:,} texts and {len(rows):,} labels. Give one for each.")
        if form != "one" and not self.several:
            raise LoraEnsError("The labels are lists, but the classifier was trained on one label a row.")
        places = {label: place for place, label in enumerate(self.classes)}
        truth = np.zeros((count, len(places) + 1), bool)
        for own, row in zip(truth, rows):
            own[[places.get(label, -1) for label in row]] = True
        return truth[:, :-1], truth[:, -1]

    def named(self, chosen: Truth) -> list[list[Any]]:
        return [[self.classes[place] for place in np.flatnonzero(row)] for row in chosen]

    def answers(self, chosen: Truth) -> list[Any]:
        return [row if self.several else row[0] for row in self.named(chosen)]

    def as_given(self, chosen: Truth) -> Any:
        if self.form == "one":
            return self.array[chosen.argmax(axis=1)]
        return chosen.astype(int) if self.form == "indicator" else self.named(chosen)

    def names(self) -> dict[int, str]:
        """The labels that are words, as words: card_arrival and cardArrival become "card arrival"."""
        texts = {place: own for place, own in enumerate(self.classes) if isinstance(own, str)}
        words = {n: re.sub(r"[_-]+|(?<=[a-z])(?=[A-Z])", " ", own).lower() for n, own in texts.items()}
        return {place: own for place, own in words.items() if re.search(r"[^\W\d]{3}|[^\0-\x7f]", own)}

    def weights(self, truth: Truth, class_weight: Any) -> Array:
        """Each row's: the mean of its classes'."""
        if class_weight is None:
            return np.ones(len(truth))
        if isinstance(class_weight, Mapping):
            if unknown := [label for label in class_weight if label not in self.classes]:
                raise LoraEnsError(
                    f"class_weight names {listed(unknown)}; the labels are {listed(self.classes)}."
                )
            by_class = np.array([class_weight.get(label, 1) for label in self.classes], float)
        elif class_weight == "balanced":
            by_class = truth.sum() / truth.shape[1] / truth.sum(axis=0).clip(min=1)
        else:
            raise LoraEnsError(f"class_weight is {class_weight!r}; it must be 'balanced', a dict or None.")
        return np.where(truth.any(axis=1), truth @ by_class / truth.sum(axis=1).clip(min=1), 1)
