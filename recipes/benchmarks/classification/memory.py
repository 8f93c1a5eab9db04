"""Resident memory after predicting, each in a fresh process. A peak would be inherited from this one."""

from functools import partial
from tempfile import TemporaryDirectory

import psutil

from benchmarks.classification import peers
from benchmarks.classification.plan import ClassifierRun
from benchmarks.speed.comparison import in_fresh_process
from lora_ens import LoraEnsembleClassifier
from lora_ens.evaluation.table import Cell, Table

TEXTS = 500


def _ours(folder: str, texts: list[str]) -> float:
    model = LoraEnsembleClassifier.from_pretrained(folder)
    model.assess(texts)
    return psutil.Process().memory_info().rss / 1e6


def _plain(backbone: str, texts: list[str]) -> float:
    peers.embed(backbone, texts)
    return psutil.Process().memory_info().rss / 1e6


def measure(plan: ClassifierRun, name: str) -> Table:
    train, test = (plan.read(f"intents/banking77/{part}") for part in ("train_10", "test"))
    texts = list(test.text[:TEXTS])
    with TemporaryDirectory() as folder:
        plan.ours().set_params(epochs=1).fit(train.text, train.label).save_pretrained(folder)
        ours, plain = map(
            in_fresh_process, [partial(_ours, folder, texts), partial(_plain, plan.backbone, texts)]
        )
    cells: list[Cell] = [f"{ours:,.0f} MB", f"{plain:,.0f} MB", f"{ours / plain:.2f}x"]
    return Table(name, f"{TEXTS} short texts.", ["ten members", "one plain pass", "ratio"], [cells])
