"""Any table of labelled examples."""

from lora_ens.data import read_examples, sample
from lora_ens.data.splitting import folds_of
from lora_ens.errors import DataUnavailable
from tasks.task import Source, Task

PARTS = ["test", "tuning", "calibration", *["training"] * 3]


def load(source: Source) -> Task:
    if not source.data:
        raise DataUnavailable("The table task needs a file of labelled examples. Pass it as --data.")
    examples = read_examples(source.data, labelled=True)
    placed = list(zip(examples, folds_of(examples, len(PARTS))))
    parts = {
        name: sample([own for own, fold in placed if PARTS[fold] == name], len(examples), name)
        for name in PARTS
    }
    return Task(
        match="exact",
        training=parts["training"][: source.train_size],
        calibration=parts["calibration"][: source.calibration_size],
        tuning=parts["tuning"],
        test=parts["test"],
        ladder={"test": parts["test"]},
        familiar="test",
        note="Half of the table is for training, and a sixth each for calibration, tuning and testing.",
    )
