"""`lora-ens classify`."""

import shlex
from dataclasses import asdict, dataclass
from typing import Literal

from lora_ens.cli.classification import TextTable
from lora_ens.cli.output import Output, folder_for, prints
from lora_ens.data import Columns, Need, locked
from lora_ens.data.model_hub import CLASSIFIER, kind_in, require_no_other_kind
from lora_ens.errors import LoraEnsError
from lora_ens.settings import ClassifierSettings, Settings, Spelling

ISSUES_SHOWN = 3


@dataclass(frozen=True)
class Classify(Settings):
    """What to train.

    Args:
        data: A table of texts and their labels, or hub:owner/name[:config][:split].
        out: The folder to write. Default: adapters/ and the name of the table.
        overwrite: Replace a classifier there, once the new one is trained.
        text_columns: Several columns to read as one text, such as question,answer.
        class_weight: balanced gives rare labels as much weight as common ones.
        weights: A column with each row's weight.
        push_to_hub: A Hub repository to upload the classifier to.
        private: Keep that repository private. One that is public already is then refused.
    """

    data: str
    out: str | None = None
    overwrite: bool = False
    text_columns: list[str] | None = None
    class_weight: Literal["balanced"] | None = None
    weights: str | None = None
    push_to_hub: str | None = None
    private: bool = True


def main(
    plan: Classify, columns: Columns, settings: ClassifierSettings, spelling: Spelling, output: Output
) -> None:
    """Train a text classifier, with calibrated confidence and no rows set aside."""
    table = TextTable(plan.data, columns, plan.text_columns or ())
    for name in plan.text_columns or ():
        table.sheet.column(Need([name]))
    if not table.sheet.size:
        raise LoraEnsError(f"{plan.data} holds no rows. Each needs a text and a label.")
    texts, labels = list(table.texts()), table.labels()
    out = folder_for(plan.out, plan.data)
    if not prints():  # it trains in one process
        return

    import pandas as pd

    from lora_ens import LoraEnsembleClassifier
    from lora_ens.data.tables.values import read_values

    weights = (
        plan.weights
        and read_values(table.sheet, {plan.weights: "number"}, spelling).fractions()[plan.weights]
    )
    with locked(out):
        require_no_other_kind(out, CLASSIFIER)
        if kind_in(out) and not plan.overwrite:
            raise LoraEnsError(f"{out} already holds a classifier. Pass --overwrite, or another --out.")
        given = asdict(settings)
        model = LoraEnsembleClassifier(
            random_state=given.pop("seed"), class_weight=plan.class_weight, **given
        )
        model.fit(
            pd.DataFrame(texts, columns=table.columns), pd.Series(labels, name=table.label_column), weights
        )
        model.save_pretrained(out)
    issues = model.label_issues()
    record = {
        "out": str(out),
        "examples": len(texts),
        "classes": model.classes_.tolist(),
        "held_out_accuracy": 1 - len(issues) / len(texts),
        "label_issues": [own._asdict() for own in issues],
    }
    lines = [
        f"Held out in turn, {record['held_out_accuracy']:.1%} of the {len(texts):,} rows get their label.",
        *(
            f"  Check row {own.row + 1}: it is labelled {own.label!r}, and looks like {own.suggested!r}."
            for own in issues[:ISSUES_SHOWN]
        ),
        f"Saved {settings.members} members in {out}. Next:",
        f'  lora-ens ask {shlex.quote(str(out))} "a text"',
    ]
    if plan.push_to_hub:
        record["address"] = model.push_to_hub(plan.push_to_hub, private=plan.private)
        lines.insert(0, f"Pushed to {record['address']}.")
    output.show(record, *lines)
