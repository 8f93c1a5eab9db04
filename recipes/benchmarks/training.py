"""Train an ensemble on one of the paper's tasks."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lora_ens.data.tables.hub import PREFIX
from lora_ens.settings import DEFAULT_BACKBONE, AdapterSettings, Precision, Settings, TrainSettings
from tasks import load_task
from tasks.task import Source


@dataclass(frozen=True)
class TrainRun(Settings):
    """The ensemble to make.

    Args:
        backbone: A Hub id or a local folder.
        precision: Of the backbone's weights. Default: fp32.
        members: How many adapters to train.
        seed: The first member's seed.
        out: The folder to write. Default: adapters/<task>.
        overwrite: Replace a finished ensemble there, once the new one is trained.
        copy_of: The Hub data set that the local data comes from, for the manifest to name in its place.
    """

    backbone: str = DEFAULT_BACKBONE
    members: int = 10
    seed: int = 0
    out: str | None = None
    overwrite: bool = False
    precision: Precision | None = None
    copy_of: str | None = None


def train_task(source: Source, run: TrainRun, adapter: AdapterSettings, training: TrainSettings) -> Path:
    """Train, or resume training; calibrate; save. Return the ensemble's folder."""
    task = load_task(source)
    # Imported late, so that missing data is reported before torch loads.
    from lora_ens import LoraEnsemble, train_into

    def make() -> LoraEnsemble:
        return LoraEnsemble(
            run.backbone, run.members, run.seed, match=task.match, precision=run.precision, **asdict(adapter)
        )

    out = Path(run.out or Path("adapters", source.task))
    named = replace(source, data=PREFIX + run.copy_of) if run.copy_of else source
    options = {"validation": task.calibration or None, "source": asdict(named), **asdict(training)}
    train_into(out, run.overwrite, make, task.training, (replace(run, overwrite=False), adapter), **options)
    return out
