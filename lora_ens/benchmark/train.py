"""Train an ensemble on one of the paper's tasks."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path

from lora_ens.config import DEFAULT_BACKBONE, AdapterSettings, Settings, TrainSettings
from lora_ens.errors import LoraEnsError
from lora_ens.tasks import load_task
from lora_ens.tasks.task import Source

logger = logging.getLogger(__name__)

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class TrainRun(Settings):
    """The ensemble to make.

    Args:
        backbone: A Hub id or a local folder.
        members: How many adapters to train.
        seed: The first member's seed.
        out: The folder to write. Default: adapters/<task>.
        overwrite: Replace a finished ensemble there, once the new one is trained.
    """

    backbone: str = DEFAULT_BACKBONE
    members: int = 10
    seed: int = 0
    out: str | None = None
    overwrite: bool = False


def train_task(source: Source, run: TrainRun, adapter: AdapterSettings, training: TrainSettings) -> Path:
    """Train, or resume training; calibrate; save. Return the ensemble's folder."""
    task = load_task(source)
    # Imported late, so that missing data is reported before torch loads.
    from lora_ens.language import storage
    from lora_ens.language.ensemble import LoraEnsemble

    out = Path(run.out or Path("adapters", source.task))
    if storage.has_manifest(out) and not run.overwrite:
        raise LoraEnsError(
            f"{out} already holds a finished ensemble. To replace it, pass OVERWRITE=1 "
            "(or --overwrite true); to keep it, OUT=folder (or --out folder)."
        )
    ensemble = LoraEnsemble(run.backbone, run.members, run.seed, match=task.match, **asdict(adapter))
    ensemble.require_room(out)
    resumed = ", resuming from the checkpoint" if (out / CHECKPOINT).exists() else ""
    logger.info(
        "Training %d members on %d %s examples%s.", run.members, len(task.training), source.task, resumed
    )
    ensemble.fit(
        task.training,
        validation=task.calibration or None,
        checkpoint=out / CHECKPOINT,
        source=asdict(source),
        **asdict(training),
    )
    ensemble.save_pretrained(out)
    (out / CHECKPOINT).unlink()
    return out
