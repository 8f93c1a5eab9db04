"""Which examples a model has learned from, kept as short hashes, so that it is never tested on them."""

import base64
from collections.abc import Iterable, Sequence

from lora_ens.data.example import Example
from lora_ens.data.seeds import digest

BYTES = 5  # among a million examples, a new one is taken for seen once in a million


def mark(example: Example) -> bytes:
    texts = (" ".join(text.casefold().split()) for text in example.key)
    return bytes.fromhex(digest(*texts))[:BYTES]


def marks(seen: str) -> set[bytes]:
    joined = base64.b64decode(seen)
    return {joined[start : start + BYTES] for start in range(0, len(joined), BYTES)}


def _joined(own: set[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(own))).decode()


def remember(examples: Iterable[Example], seen: str = "") -> str:
    return _joined(marks(seen) | set(map(mark, examples)))


def merged(seen: str, other: str) -> str:
    return _joined(marks(seen) | marks(other))


def unseen(examples: Sequence[Example], seen: str) -> list[int]:
    known = marks(seen)
    return [index for index, example in enumerate(examples) if mark(example) not in known]
