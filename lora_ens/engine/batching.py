"""Which prompts run together. Batches are bounded by tokens, so memory is too."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from lora_ens.data.tokenization import Tokens, common_start
from lora_ens.data.tokenization.template import Prompt

# A node attends over its whole trie, masked or not, so tries stay short unless prompts share much.
TRIE_TOKENS = 128


def pack[T](items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive runs whose sizes sum to at most `limit`. An item larger than that runs alone."""
    run: list[T] = []
    used = 0
    for item in items:
        if run and used + size(item) > limit:
            yield run
            run, used = [], 0
        run.append(item)
        used += size(item)
    if run:
        yield run


class Bundle(NamedTuple):
    """Prompts that share a tree."""

    frozen: Tokens
    indices: list[int]
    trie_tokens: int  # the most that one member's trie can come to hold


def bundles(prompts: Sequence[Prompt], answer_tokens: Sequence[int], trie_limit: int) -> list[Bundle]:
    """Put prompts with a common start together, in tries of at most `trie_limit` tokens where they fit."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    result = []
    for frozen, same_context in groupby(order, key=lambda index: prompts[index].frozen):
        indices: list[int] = []
        read = held = 0
        for index in same_context:
            tokens = prompts[index].adapted
            shared = common_start(tokens, prompts[indices[-1]].adapted) if indices else 0
            new = len(tokens) - shared
            too_wide = read + new > TRIE_TOKENS and shared * 8 < read
            # Running members in groups is cheaper than reading a long common start again.
            too_large = held + new + answer_tokens[index] > max(trie_limit, 2 * shared)
            if indices and (too_large or (too_wide and new)):
                result.append(Bundle(frozen, indices, held))
                indices, read, held, new = [], 0, 0, len(tokens)
            indices.append(index)
            read += new
            held += new + answer_tokens[index]
        result.append(Bundle(frozen, indices, held))
    return result
