"""`lora-ens calibrate`."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lora_ens.cli.classification import labelled
from lora_ens.cli.loading import Loading, is_classifier
from lora_ens.cli.output import Output, prints
from lora_ens.data import Columns, locked
from lora_ens.data.example import have_verdicts
from lora_ens.data.model_hub import kind_in
from lora_ens.errors import LoraEnsError
from lora_ens.settings import AnswerSettings, Settings


@dataclass(frozen=True)
class Calibrate(Settings):
    """What to calibrate.

    Args:
        ensemble: Its folder or Hub id.
        data: A table of labelled examples. An ensemble leaves out those that it was trained on.
        max_error: Find the threshold at which accepted answers are wrong at most this often, such as 0.05.
        probability: How sure to be of that.
        out: A new folder to save to. Default: the ensemble's own.
    """

    ensemble: str
    data: str
    max_error: float | None = None
    probability: float = 0.9
    out: str | None = None

    def __post_init__(self) -> None:
        self._number("max_error", 1e-4, 0.99)
        self._number("probability", 0.5, 0.9999)


def main(
    plan: Calibrate, columns: Columns, answering: AnswerSettings, loading: Loading, output: Output
) -> None:
    """Learn confidence from labelled examples or, with --max_error, when to pass a prompt to a person."""
    out, classifies = Path(plan.out or plan.ensemble), is_classifier(plan.ensemble)
    if plan.out and out.resolve() != Path(plan.ensemble).resolve() and kind_in(out):
        raise LoraEnsError(f"{out} already holds another model. Save to a new folder.")
    if not (plan.out or kind_in(out)):
        raise LoraEnsError(
            f"There is no saved ensemble in {out} to update. Pass a folder to save to as --out."
        )
    goal: dict[str, Any] = {"max_error": plan.max_error, "probability": plan.probability}
    with ExitStack() as held:
        if prints():
            held.enter_context(locked(out))
        if classifies:
            model = loading.classifier(plan.ensemble, answering)
            threshold = model.calibrate(*labelled(model, plan.data, columns), **goal).threshold
            if prints():
                model.save_pretrained(out)
        else:
            examples, ensemble = columns.read(plan.data, labelled=True), loading.ensemble(plan.ensemble)
            ensemble.calibrate(examples, **goal, **asdict(answering))
            ensemble.save_pretrained(out)
            judged = have_verdicts(examples)
            threshold = ensemble.scoring_threshold if judged else ensemble.threshold
    record = {
        "out": str(out),
        "threshold": threshold
        and {k: v for k, v in asdict(threshold).items() if k not in ("conditions", "max_new_tokens")},
    }
    output.show(record, threshold.promise if threshold else "Confidence is calibrated.", f"Saved in {out}.")
