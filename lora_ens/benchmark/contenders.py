"""What the speed benchmark times. Each function runs in a fresh process, so its peak memory is its own."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lora_ens.config import TrainSettings
from lora_ens.examples import Example

MAX_NEW_TOKENS = 32
ONE_EPOCH = TrainSettings(epochs=1)


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory, loading included
    answer_tokens: float | None = None  # mean over the answers written


def _timed(warm_up: Callable[[], Any], work: Callable[[], list[int] | None]) -> Timing:
    """`work` returns its answers' lengths, if it writes any. The warm-up pages the weights in."""
    warm_up()
    began = time.perf_counter()
    lengths = work()
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timing(seconds, peak / 1e6, sum(lengths) / len(lengths) if lengths else None)


def prepare(backbone: str, members: int, examples: Sequence[Example], folder: Path) -> None:
    """Train members that answer at a natural length, in `folder`/default; small batches get there sooner.

    `folder`/ordinary gets the same weights as ordinary LoRA.
    """
    from lora_ens import LoraEnsemble
    from lora_ens.language import storage

    ensemble = LoraEnsemble(backbone, members).fit(examples, validation=None, epochs=1, batch_size=2)
    ensemble.save_pretrained(folder / "default")
    manifest, trained = storage.load(folder / "default")
    ordinary = [replace(m, config=m.config | {"alora_invocation_tokens": None}) for m in trained]
    checksums = {member.name: member.checksum for member in ordinary}
    storage.save(folder / "ordinary", replace(manifest, members=checksums), ordinary)


def our_training(backbone: str, members: int, examples: Sequence[Example]) -> Timing:
    from lora_ens import LoraEnsemble

    ensemble = LoraEnsemble(backbone, members)

    def work() -> None:
        ensemble.fit(examples, validation=None, epochs=ONE_EPOCH.epochs)

    return _timed(lambda: ensemble.predict(["1"], max_new_tokens=1), work)


def peft_training(backbone: str, examples: Sequence[Example]) -> Timing:
    from lora_ens.benchmark.peft_loop import PeftMember

    member = PeftMember(backbone)
    return _timed(lambda: member.answer([Example("1")], 1, 1), lambda: member.fit(examples, ONE_EPOCH))


def our_answering(folder: Path, calls: Sequence[Sequence[Example]]) -> Timing:
    from lora_ens import LoraEnsemble

    ensemble = LoraEnsemble.from_pretrained(folder)

    def work() -> list[int]:
        predictions = [p for call in calls for p in ensemble.predict(call, max_new_tokens=MAX_NEW_TOKENS)]
        return [len(draft.tokens) for p in predictions for draft in p.drafts]

    return _timed(lambda: ensemble.predict(["1"], max_new_tokens=1), work)


def peft_answering(
    backbone: str, adapter: Path, calls: Sequence[Sequence[Example]], batch_size: int
) -> Timing:
    from lora_ens.benchmark.peft_loop import PeftMember

    member = PeftMember(backbone, adapter)

    def work() -> list[int]:
        return [len(answer) for call in calls for answer in member.answer(call, batch_size, MAX_NEW_TOKENS)]

    return _timed(lambda: member.answer([Example("1")], 1, 1), work)
