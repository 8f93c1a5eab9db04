"""Predictions in their prompts' order, from batches and from processes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lora_ens.examples import Example
from lora_ens.language import processes
from lora_ens.language.template import Prompt
from lora_ens.prediction import Prediction
from lora_ens.progress import progress

Work = Callable[[list[int]], Iterator[dict[int, Prediction]]]  # yields by place in the list that it is given


def gather(
    label: str, prompts: Sequence[Prompt], excerpts: Mapping[int, tuple[int, int]], work: Work
) -> list[Prediction]:
    """Each process takes a run of the sorted prompts, which keeps contexts together. All get every result."""
    process, count = processes.place()
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    own = np.array_split(np.array(order, int), count)[process].tolist()
    done: dict[int, Prediction] = {}
    with progress(label, len(own)) as advance:
        for batch in work(own):
            done |= {own[place]: prediction for place, prediction in batch.items()}
            advance(len(batch))
    if count > 1:
        shares = processes.exchange(json.dumps([(n, p.as_dict()) for n, p in done.items()]).encode())
        done = {n: Prediction.from_dict(record) for share in shares for n, record in json.loads(share)}
    done |= {index: replace(done[index], excerpt=span) for index, span in excerpts.items()}
    return [done[index] for index in range(len(prompts))]


def as_typed(predictions: Sequence[Prediction], examples: Sequence[Example]) -> list[Prediction]:
    """With each excerpt's place in the context as the user gave it."""
    return [
        replace(p, excerpt=(own.typed_offset(p.excerpt[0]), own.typed_offset(p.excerpt[1])))
        if p.excerpt
        else p
        for p, own in zip(predictions, examples)
    ]
