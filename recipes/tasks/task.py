"""What a task provides."""

from dataclasses import dataclass, field
from pathlib import Path

from lora_ens.data import Example
from lora_ens.data.tables.hub import PREFIX
from lora_ens.errors import DataUnavailable
from lora_ens.settings import Settings


@dataclass(frozen=True)
class Source(Settings):
    """Which examples to use. It is saved in the manifest, so that evaluation finds the same splits.

    Args:
        task: mutation, arithmetic, squad or table.
        data: A folder of the task's files, a table, or for squad hub:owner/name. Default: generated, or the
            Hub.
        train_size: Training examples. Default: all that there are (arithmetic generates 60,000).
        calibration_size: Examples to calibrate confidence on.
        trivia: For arithmetic's last step, an NQ-open JSON Lines file. Default: the bundled questions.
        articles: For squad, the titles of the training articles to use. Default: all.
        v2_articles: For squad, the training articles whose unanswerable questions of SQuAD 2.0 are added.
    """

    task: str = "mutation"
    data: str | None = None
    train_size: int | None = None
    calibration_size: int = 500
    trivia: str | None = None
    articles: list[str] | None = None
    v2_articles: list[str] | None = None

    def __post_init__(self) -> None:
        self._number("calibration_size", 0, whole=True)
        self._number("train_size", 1, whole=True)
        for name in ("data", "trivia"):
            if (path := getattr(self, name)) and not str(path).startswith(PREFIX):
                object.__setattr__(self, name, str(Path(path).expanduser().resolve()))


@dataclass(frozen=True)
class Task:
    """Every list is in a seeded random order, so its start is a sample."""

    match: str
    training: list[Example]
    calibration: list[Example]
    tuning: list[Example]  # for choosing settings
    test: list[Example]  # for reporting, with every gold answer
    ladder: dict[str, list[Example]]  # from familiar to foreign, with one gold answer a question
    familiar: str  # the step that the others are told from when shift is measured
    note: str
    # For "tuning" and "test": that part's questions under other shifts than the ladder's.
    shifts: dict[str, dict[str, list[Example]]] = field(default_factory=dict)


def data_folder(data: str) -> Path:
    if not Path(data).is_dir():
        raise DataUnavailable(f"There is no folder {data}. Pass the task's folder as DATA= (or --data).")
    return Path(data)
