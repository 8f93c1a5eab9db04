"""Which words drove a decision, found by leaving each out in turn."""

import re
from collections.abc import Iterator

import numpy as np

from lora_ens.classifier.calibration import Calibration
from lora_ens.classifier.committee import Committee
from lora_ens.classifier.texts import Cells

# Each piece costs a reading of the whole text, so a long one is left out in runs of words.
MAX_PIECES, MIN_PIECES, CHARACTERS_READ = 64, 4, 60_000
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\s\u3040-\u30ff\u4e00-\u9fff]+")  # no spaces there


def _pieces(text: Cells) -> Iterator[tuple[str, Cells]]:
    """Each with the text that is left without it."""
    words = [list(_WORD.finditer(cell)) for cell in text]
    most = int(np.clip(CHARACTERS_READ // sum(map(len, text)), MIN_PIECES, MAX_PIECES))
    step = -(-sum(map(len, words)) // most)
    for column, (cell, own) in enumerate(zip(text, words)):
        for run in (own[n : n + step] for n in range(0, len(own), step)):
            start, end = run[0].start(), run[-1].end()
            yield cell[start:end], (*text[:column], cell[:start].rstrip() + cell[end:], *text[column + 1 :])


def influences(committee: Committee, calibration: Calibration, text: Cells) -> list[tuple[str, float]]:
    """Each word, in order, with how far the answer's probability falls without it."""
    words, without = zip(*_pieces(text))
    probabilities = calibration.scaling(committee.scores([text, *without]).logits)
    whole, *others = calibration.likelihood(probabilities, calibration.chosen(probabilities[0])).tolist()
    return [(word, whole - own) for word, own in zip(words, others)]
