"""An evaluation's per-example rows. Every table and figure is made from these, without the model."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lora_ens.data import replacing
from lora_ens.errors import LoraEnsError, first_line
from lora_ens.evaluation.folder import ROWS, require_room

FORMAT_VERSION = 4
READABLE_VERSIONS = (1, 2, 3, 4)  # each only adds keys, which have defaults

# How a row's answers were written: the product's default, or one of the paper's two sampling protocols.
GREEDY, SAMPLED, TEN_SAMPLES = "greedy", "sampled", "ten samples"


@dataclass(frozen=True)
class Graded:
    answer: str
    right: bool
    f1: float
    cut_off: bool
    confidence: float | None
    measures: dict[str, float]
    abstain: bool | None = None
    choice_probability: float | None = None
    unfamiliar: bool | None = None
    no_answer: bool | None = None
    fields: dict[str, float | None] | None = None  # of a JSON answer: each one's confidence

    @property
    def answer_confidence(self) -> float | None:
        """That an answer was given, and is right."""
        return self.confidence and self.confidence * (not self.no_answer)


@dataclass(frozen=True)
class Row:
    step: str | None  # of the ladder, or another shift; None for the held-out questions
    decoding: str
    group: str  # rows that share a passage share this
    kind: str
    prompt: str
    golds: list[str]
    tokens: list[tuple[str, float]]  # the chosen answer's, each with its mean probability
    chosen: Graded
    members: list[Graded]  # each member's own answer, judged by itself
    sentences: list[tuple[str, float]] | None = None  # of a long chosen answer, each with its confidence


@dataclass(frozen=True)
class Evaluation:
    about: dict[str, Any]  # task, backbone, members, settings
    rows: list[Row]

    def select(self, step: str | None, decoding: str = GREEDY) -> list[Row]:
        return [row for row in self.rows if (row.step, row.decoding) == (step, decoding)]

    @property
    def steps(self) -> list[str]:
        return list(dict.fromkeys(row.step for row in self.rows if row.step is not None))

    @property
    def ladder(self) -> list[str]:
        """The steps that were also sampled, as in the paper."""
        return [step for step in self.steps if self.select(step, SAMPLED)]

    def write(self, folder: Path) -> None:
        """A first line about the run, then one line a row."""
        records = [{"format_version": FORMAT_VERSION, **self.about}, *map(asdict, self.rows)]
        require_room(folder, [ROWS])
        with replacing(folder / ROWS) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in records))

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        path = folder / ROWS
        try:
            about, *records = map(json.loads, path.read_bytes().splitlines())
            if (version := about.pop("format_version")) in READABLE_VERSIONS:
                return cls(about, [_row(**record) for record in records])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise LoraEnsError(f"{path} is missing or damaged: {first_line(error)}") from error
        raise LoraEnsError(f"{path} has format version {version!r}, not {FORMAT_VERSION}. Upgrade lora-ens.")


def _row(chosen: dict, members: list[dict], **rest: Any) -> Row:
    rest |= {name: list(map(tuple, rest[name])) for name in ("tokens", "sentences") if rest.get(name)}
    return Row(chosen=Graded(**chosen), members=[Graded(**member) for member in members], **rest)
