"""`lora-ens train`."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from lora_ens.cli.output import Output, folder_for
from lora_ens.data import Columns, matcher, require_writable
from lora_ens.data.structure import parsed
from lora_ens.errors import LoraEnsError
from lora_ens.settings import (
    AdapterSettings,
    NewEnsemble,
    TrainSettings,
)


@dataclass(frozen=True)
class Train(NewEnsemble):
    """What to train.

    Args:
        data: A table of examples, or hub:owner/name[:config][:split].
        start_from: An ensemble to go on training, in place of new members.
        match: What counts as the same answer: exact (the default), squad, numeric, json, semantic, or an
            F1 threshold.
        choices: The only answers allowed, for classification: such as yes,no, or auto for those in the table.
        schema: For JSON answers: a file with their JSON Schema, or false to treat them as text.
        validation: What to calibrate on: auto, a share of the examples, a table, or none.
        log_with: Accelerate's trackers, such as tensorboard.
        push_to_hub: A Hub repository to upload the ensemble to.
        private: Keep that repository private. One that is public already is then refused.
    """

    data: str
    start_from: str | None = None
    match: float | str | None = None
    choices: list[str] | Literal["auto"] | None = None
    schema: str | None = None
    validation: float | str = "auto"
    log_with: list[str] | None = None
    push_to_hub: str | None = None
    private: bool = True


def _schema_in(path: str) -> Any:
    if path == "false":
        return False
    if (schema := parsed(Path(path).read_text(encoding="utf-8-sig", errors="replace"))) is None:
        raise LoraEnsError(f"{path} must hold a JSON Schema, which is one JSON object.")
    return schema


def main(
    plan: Train, columns: Columns, adapter: AdapterSettings, training: TrainSettings, output: Output
) -> None:
    """Train an ensemble and calibrate it. If it is stopped, the same command resumes."""
    examples = columns.read(plan.data, labelled=True)
    validation: Any = {"auto": "auto", "none": None}.get(str(plan.validation), plan.validation)
    if isinstance(validation, str) and validation != "auto":
        validation = columns.read(validation, labelled=True)
    if plan.start_from and (
        adapter != AdapterSettings() or (plan.members, plan.seed) != (Train.members, Train.seed)
    ):
        raise LoraEnsError(
            "With --start_from the members exist already, so their number and shape cannot be set."
        )
    matcher(plan.match or "exact")
    out = folder_for(plan.out, plan.data)
    require_writable(out)

    from lora_ens import train_into

    options = {
        "validation": validation,
        "choices": plan.choices,
        "schema": plan.schema and _schema_in(plan.schema),
        "log_with": plan.log_with,
        **asdict(training),
    }
    ensemble = train_into(
        out, plan, adapter, examples, plan.match, plan.start_from, source={"data": plan.data}, **options
    )
    why = ensemble.why_no_confidence()
    record = {
        "out": str(out),
        "members": ensemble.members,
        "examples": len(examples),
        "why_no_confidence": why,
    }
    lines = [
        f"Saved {len(ensemble.members)} members in {out}. Next:",
        f'  lora-ens ask {shlex.quote(str(out))} "a prompt"',
    ]
    if plan.push_to_hub:
        record["address"] = ensemble.push_to_hub(plan.push_to_hub, private=plan.private)
        lines.insert(0, f"Pushed to {record['address']}.")
    output.show(record, *lines)
