"""A user's table, as the texts and labels that a classifier takes."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import yaml

from lora_ens.data import Columns, Need, Sheet, column_key, open_table
from lora_ens.data.examples import USUAL_NAMES, as_text
from lora_ens.data.tables.sheet import Numeral
from lora_ens.errors import LoraEnsError

logger = logging.getLogger(__name__)

LABEL_NAMES = ("label", "labels", *USUAL_NAMES["answer"], "intent", "class")
SEPARATORS = ";|,"


class TextTable:
    """`texts` and `label` are the columns to look for first, unless flags name others."""

    def __init__(
        self, data: str, flags: Columns, texts: Sequence[Any] = (), label: str | None = None
    ) -> None:
        self._texts = [own for own in texts if isinstance(own, str)]
        self._label = Need(
            [flags.answer_column] if flags.answer_column else [*filter(None, [label]), *LABEL_NAMES],
            "Name it with --answer_column, or rename it.",
        )
        first = Need([*self._texts[-1:], *flags.need("prompt").names], flags.need("prompt").hint)
        self.sheet: Sheet = open_table(data, [first], flags.encoding)
        named = flags.prompt_column or flags.context_column
        found = [Need([own]).among(self.sheet.keyed) for own in self._texts]
        if named or not found or (None in found and len(texts) == 1):
            roles = flags.headings(self.sheet.keyed, labelled=False)
            found = [roles[role] for role in ("context", "prompt") if role in roles][-len(texts) :]
            self._texts = found or list(flags.need("prompt").names[:1])
        self.columns = [self.sheet.column(Need([own])) for own in self._texts] if self.sheet.columns else []

    def texts(self) -> Iterator[list[str]]:
        for number, row in enumerate(self.sheet.rows(), 1):
            cells = [str(as_text(row.get(name), f"Row {number}'s text")) for name in self.columns]
            if not "".join(cells).strip():
                raise LoraEnsError(f"Row {number} has no text. Fill it in or leave the row out.")
            yield cells

    @property
    def label_column(self) -> str:
        others = {key: own for key, own in self.sheet.keyed.items() if own not in self.columns}
        return self.sheet.column(Need([self._label.require(others, self.sheet.name)]))

    def labels(self, classes: Sequence[Any] = (), several: bool = False) -> list[Any]:
        """Spelt as the `classes` are, or else in their commonest letter case."""
        name = self.label_column
        cells = [_parsed(row.get(name), f"Row {n}'s label") for n, row in enumerate(self.sheet.rows(), 1)]
        known = {_key(_text(own, "A label")): own for own in classes}
        if several or not classes:
            cells = _split(cells, {*known, *(_key(own) for own in cells if isinstance(own, str))})
        rows = [own if isinstance(own, list) else [own] for own in cells]
        for label, _ in Counter(label for row in rows for label in row).most_common():
            known.setdefault(_key(label), label)
        if several or any(isinstance(own, list) for own in cells):
            return [[known[_key(label)] for label in row if label] for row in rows]
        return [known[_key(label)] for [label] in rows]


def _key(label: str) -> str:
    return column_key(label) if len(label) > 1 else label  # grades A and a may differ


def _text(cell: Any, where: str) -> str:
    text = as_text(cell, where)
    return f"{Decimal(text).normalize():f}" if isinstance(text, Numeral) else text.strip()


def _parsed(cell: Any, where: str) -> str | list[str]:
    """A CSV holds a list as the text ["a", "b"]."""
    if isinstance(cell, str) and re.fullmatch(r"""\[(\s*(["'].*["']|[\d, ]*)\s*)\]""", cell.strip()):
        with suppress(yaml.YAMLError):
            cell = yaml.load(cell, yaml.BaseLoader)
    return [_text(own, where) for own in cell] if isinstance(cell, list) else _text(cell, where)


def _split(cells: list[Any], alone: set[str]) -> list[Any]:
    """A cell such as "joy; anger" is two labels, if the table also has each of those alone."""
    texts = {own for own in cells if isinstance(own, str)}
    for mark in SEPARATORS:
        joined = (own for own in sorted(texts) if mark in own)
        if example := next(
            (own for own in joined if {_key(p.strip()) for p in own.split(mark)} <= alone), None
        ):
            logger.info("Reading %r, and cells like it, as several labels.", example[:60])
            return [
                [part.strip() for part in own.split(mark)] if isinstance(own, str) else own for own in cells
            ]
    return cells


def table_for(model: Any, data: str, flags: Columns) -> TextTable:
    return TextTable(data, flags, model.fitted_.columns, model.fitted_.labels.name)


def labelled(model: Any, data: str, flags: Columns) -> tuple[list[list[str]], list[Any]]:
    table, labels = table_for(model, data, flags), model.fitted_.labels
    return list(table.texts()), table.labels(labels.classes, labels.several)
