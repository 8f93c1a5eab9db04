"""The order in which each member meets the examples."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lora_ens.data import grouped, stream
from lora_ens.data.tokenization import Tokens
from lora_ens.data.tokenization.template import Prompt
from lora_ens.engine.batching import pack
from lora_ens.settings import TrainSettings

# With ordinary LoRA a member reads each context itself, so this many of its questions stay together.
QUESTIONS_TOGETHER = 5


class Step(NamedTuple):
    contexts: list[Tokens]  # the frozen contexts to hold
    batches: list[list[int]]  # each member's examples
    epoch: int = 1
    ends_epoch: bool = False


class Schedule:
    """Members share a window of frozen contexts, and each shuffles the window's examples its own way.

    Windows do not depend on the members, so a member trains alike whoever trains beside it.
    """

    def __init__(self, prompts: Sequence[Prompt], contexts: Sequence[str], settings: TrainSettings) -> None:
        self.prompts, self.contexts, self.batch_size = prompts, contexts, settings.batch_size
        groups = grouped(range(len(prompts)), lambda index: prompts[index].frozen or index)
        self.windows: list[list[int]] = []
        self.epochs: list[int] = []  # of each window
        for epoch in range(settings.epochs):
            shuffled = [groups[index] for index in stream("windows", epoch).permutation(len(groups))]
            for window in pack(shuffled, lambda group: len(prompts[group[0]].frozen), settings.window_tokens):
                self.windows.append([index for group in window for index in group])
                self.epochs.append(epoch + 1)

    def __len__(self) -> int:
        return sum(math.ceil(len(window) / self.batch_size) for window in self.windows)

    def steps(self, members: Sequence[str]) -> Iterator[Step]:
        for number, window in enumerate(self.windows):
            contexts = list(dict.fromkeys(self.prompts[index].frozen for index in window))
            count = math.ceil(len(window) / self.batch_size)
            orders = [self._shuffled(window, stream(member, "order", number)) for member in members]
            epoch = self.epochs[number]
            is_last = epoch not in self.epochs[number + 1 : number + 2]
            for taken, batches in enumerate(zip(*(np.array_split(order, count) for order in orders)), 1):
                yield Step(contexts, [batch.tolist() for batch in batches], epoch, is_last and taken == count)

    def _shuffled(self, window: list[int], own: np.random.Generator) -> list[int]:
        def together(index: int) -> object:
            return index if self.prompts[index].frozen else self.contexts[index] or index

        groups = grouped(own.permutation(window).tolist(), together)
        runs = [
            group[n : n + QUESTIONS_TOGETHER]
            for group in groups
            for n in range(0, len(group), QUESTIONS_TOGETHER)
        ]
        return [index for run in own.permutation(len(runs)) for index in runs[run]]
