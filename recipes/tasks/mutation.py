"""Character mutation: name the letter that is blanked out of an ever more damaged alphabet."""

from collections.abc import Iterable

import numpy as np

from lora_ens.data import Example, stream
from lora_ens.errors import LoraEnsError
from tasks.task import Source, Task

ALPHABET = "abcdefghijklmnopqrstuvwxy"
MAX_MUTATIONS = 30
STEP_SIZE = 200
TEST_SIZE = 1000


def mutated(blank: int, mutations: int, random: np.random.Generator) -> Example:
    """Positions are drawn with replacement, as there can be more mutations than letters."""
    letters = list(ALPHABET)
    for offset, shift in random.integers(1, len(ALPHABET), size=(mutations, 2)):
        position = (blank + offset) % len(ALPHABET)
        letters[position] = ALPHABET[(ALPHABET.index(letters[position]) + shift) % len(ALPHABET)]
    letters[blank] = "_"
    return Example("".join(letters), (ALPHABET[blank],))


def _examples(levels: Iterable[int], *seed: object) -> list[Example]:
    """Each run of 25 blanks every letter once. Repeated prompts are dropped."""
    random = stream("mutation", *seed)
    blanks = random.permutation(len(ALPHABET)).tolist()
    return list(
        dict.fromkeys(mutated(blanks[n % len(blanks)], level, random) for n, level in enumerate(levels))
    )


def load(source: Source) -> Task:
    if source.data:
        raise LoraEnsError("The mutation task is generated, and reads no data. Leave DATA out.")

    def mixed(size: int, part: str) -> list[Example]:
        return _examples(stream("levels", part).integers(1, MAX_MUTATIONS + 1, size), part)

    ladder = {str(level): _examples([level] * STEP_SIZE, level) for level in range(MAX_MUTATIONS + 1)}
    calibration = mixed(source.calibration_size, "calibration")
    seen = set(calibration)
    return Task(
        match="exact",
        training=ladder["0"][: source.train_size],
        calibration=calibration,
        tuning=[example for example in mixed(TEST_SIZE, "tuning") if example not in seen],
        test=[example for example in mixed(TEST_SIZE, "test") if example not in seen],
        ladder=ladder,
        familiar="0",
        note="There are only 25 prompts without mutations, and members train on all of them. Confidence is "
        "calibrated and tested on separately seeded prompts with 1 to 30 mutations. Steps count mutations.",
    )
