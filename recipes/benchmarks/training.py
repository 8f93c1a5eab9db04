"""Train an ensemble on one of the paper's tasks."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lora_ens.data.tables.hub import PREFIX
from lora_ens.settings import (
    AdapterSettings,
    NewEnsemble,
    TrainSettings,
)
from tasks import load_task
from tasks.task import Source


@dataclass(frozen=True)
class TrainRun(NewEnsemble):
    """The ensemble to make.

    Args:
        copy_of: The Hub data set that the local data comes from, for the manifest to name in its place.
        start_from: An ensemble to go on training, in place of new members.
    """

    copy_of: str | None = None
    start_from: str | None = None


def train_task(source: Source, run: TrainRun, adapter: AdapterSettings, training: TrainSettings) -> Path:
    """Train, or resume training; calibrate; save. Return the ensemble's folder."""
    task = load_task(source)
    # Imported late, so that missing data is reported before torch loads.
    from lora_ens import train_into

    out = Path(run.out or Path("adapters", source.task))
    named = replace(source, data=PREFIX + run.copy_of) if run.copy_of else source
    options = {"validation": task.calibration or None, "source": asdict(named), **asdict(training)}
    train_into(out, run, adapter, task.training, task.match, run.start_from, **options)
    return out
