"""Addition and subtraction, after the DeepMind Mathematics Dataset's `add_or_sub` (Saxton et al. 2019)."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np

from lora_ens.data import Example, read_text, sample, stream
from lora_ens.errors import DataUnavailable, LoraEnsError
from tasks.task import Source, Task, data_folder
from tasks.trivia import load_trivia

FILE = "arithmetic__add_or_sub.txt"
# About how many digits the two operands have between them.
ENTROPY = {"easy": (4, 8), "medium": (8, 12), "hard": (12, 16)}
GENERATED = 60_000
HELD_OUT = 2000  # for each of test, tuning and calibration

PHRASINGS = {
    "sum": [
        *("{p} + {q}", "{p}+{q}", "Compute {p} + {q}.", "Evaluate {p} + {q}.", "How much is {p} + {q}?"),
        *("How much is {p} plus {q}?", "Add {p} to {q}.", "Find the sum of {p} and {q}."),
        *("Increase {p} by {q}.", "What do {p} and {q} add up to?", "Give the total of {p} and {q}."),
    ],
    "difference": [
        *("{p} - {q}", "Compute {p} - {q}.", "Evaluate {p} - {q}.", "How much is {p} - {q}?"),
        *(
            "How much is {p} minus {q}?",
            "Subtract {q} from {p}.",
            "Take {q} from {p}.",
            "Decrease {p} by {q}.",
        ),
    ],
    "distance": ["How far apart are {p} and {q}?", "Find the gap between {p} and {q}."],
}
_NUMBER = r"-?\d+(?:\.\d+)?"
_INFIX = re.compile(rf"({_NUMBER}) ?(\+|-|plus|minus|take away) ?({_NUMBER})")


def _written(number: Decimal) -> str:
    return format(number.normalize() + 0, "f")  # adding 0 turns -0 into 0


def _operand(entropy: float, random: np.random.Generator) -> Decimal:
    reach = math.ceil(10**entropy / 2)
    whole = Decimal(int(random.integers(-reach, reach + 1)))
    return whole.scaleb(-int(random.integers(1, math.ceil(entropy) + 1))) if random.random() < 0.5 else whole


def generate(count: int, *seed: object) -> list[Example]:
    """Questions of each difficulty in turn."""
    random = stream("arithmetic", *seed)
    examples = []
    for number in range(count):
        difficulty = list(ENTROPY)[number % len(ENTROPY)]
        entropy = random.uniform(*ENTROPY[difficulty])
        first = max(1, random.uniform(0, entropy))
        p, q = _operand(first, random), _operand(max(1, entropy - first), random)
        operation = ("sum", "difference", "distance")[random.choice(3, p=[0.5, 0.42, 0.08])]
        answer = {"sum": p + q, "difference": p - q, "distance": abs(p - q)}[operation]
        phrasing = PHRASINGS[operation][random.integers(len(PHRASINGS[operation]))]
        prompt = phrasing.format(p=_written(p), q=_written(q))
        examples.append(Example(prompt, (_written(answer),), kind=difficulty))
    return examples


def with_operator(examples: Sequence[Example], symbol: str) -> list[Example]:
    """The questions that have an operator between their numbers, as products ("*") or quotients ("/")."""
    changed = []
    for example in examples:
        if not (found := _INFIX.search(example.prompt)) or (symbol == "/" and not Decimal(found[3])):
            continue
        p, operator, q = found.groups()
        if symbol == "*":
            word, answer = "times", _written(Decimal(p) * Decimal(q))
        else:
            word, answer = "divided by", str(Fraction(p) / Fraction(q))
        start, end = found.span(2)
        prompt = example.prompt[:start] + (word if operator[0].isalpha() else symbol) + example.prompt[end:]
        changed.append(Example(prompt, (answer,), kind=example.kind))
    return changed


def read_file(path: Path, kind: str) -> list[Example]:
    """The released format: a question's line, then its answer's."""
    text = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    for number, answer in lines[1::2]:
        if not re.fullmatch(_NUMBER, answer):
            raise LoraEnsError(
                f"Line {number} of {path} should be a number in UTF-8, but is {answer[:40]!r}."
            )
    if not lines or len(lines) % 2:
        raise LoraEnsError(f"{path} is empty, or its last question has no answer.")
    return [Example(q, (a,), kind=kind) for (_, q), (_, a) in zip(lines[::2], lines[1::2])]


def _released(folder: Path, parts: str) -> list[Example]:
    paths = sorted(folder.glob(f"{parts}/{FILE}*"))
    if not paths:
        raise DataUnavailable(
            f"{folder} has no {parts}/{FILE}. Pass the data set's top folder, or leave DATA out."
        )
    examples = [e for path in paths for e in read_file(path, path.parent.name.removeprefix("train-"))]
    return sample(examples, None, parts)


def load(source: Source) -> Task:
    # Held-out questions come first, so that they are the same at every training size.
    if source.data:
        pool = _released(data_folder(source.data), "train-*")
    else:
        pool = generate(3 * HELD_OUT + (source.train_size or GENERATED))
    pool = list({example.prompt: example for example in pool}.values())
    part = min(HELD_OUT, len(pool) // 10) if source.data else HELD_OUT
    test, tuning, calibration = (pool[n * part : (n + 1) * part] for n in range(3))
    training = pool[3 * part :][: source.train_size]
    familiar = sample(training, HELD_OUT, "train step")
    return Task(
        match="numeric",
        training=training,
        calibration=calibration[: source.calibration_size],
        tuning=tuning,
        test=test,
        ladder={
            "train": familiar,
            "test": test,
            "multiplication": with_operator(familiar, "*"),
            "division": with_operator(familiar, "/"),
            "trivia": load_trivia(source.trivia),
        },
        familiar="test",
        note="Training and test questions are drawn alike from the three difficulties. Multiplication and "
        "division are training questions with the operator replaced. The bundled trivia are model-written.",
    )
