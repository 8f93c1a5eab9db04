"""Asking a few members first, and all of them only while the answer is in doubt."""

from collections.abc import Callable, Iterator, Sequence

from lora_ens.data.tokenization.template import Prompt
from lora_ens.inference.prediction import Prediction
from lora_ens.inference.runner import Runner

FIRST_MEMBERS = 3
HOPELESS = 0.02  # a likelihood below which further members would hardly ever write the same answer

Batches = Iterator[dict[int, Prediction]]  # under their prompts' indices
Work = Callable[[Runner, Sequence[Prompt]], Batches]


def in_doubt(p: Prediction) -> bool:
    return p.measures["votes"] < 1 and (p.choices is not None or p.likelihood >= HOPELESS)


def adaptively(work: Work, runner: Runner, prompts: Sequence[Prompt]) -> Batches:
    """A prompt in doubt gets just what the whole ensemble would have given it."""
    if len(runner.members) < 2 * FIRST_MEMBERS:
        yield from work(runner, prompts)
        return
    for batch in work(runner.with_first(FIRST_MEMBERS), prompts):
        doubtful = [index for index, p in batch.items() if in_doubt(p)]
        yield {index: p for index, p in batch.items() if not in_doubt(p)}
        for again in work(runner, [prompts[index] for index in doubtful]):
            yield {doubtful[place]: p for place, p in again.items()}
