"""Settings. Each field is at once a keyword argument, a flag, a YAML key and a saved record."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

from lora_ens.errors import LoraEnsError

DEFAULT_BACKBONE = "openai-community/gpt2"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_MEMBERS = 256
MAX_CHOICES = 1000
# Shares of the blocks, from the bottom, that the fast preset leaves without adapters, and makes a trunk of.
FAST_BARE_BLOCKS, FAST_SHARED_BLOCKS = 1 / 4, 1 / 2

Estimator = Literal["ensemble", "single", "single_sampled"]
Choice = Literal["vote", "likelihood"]
Precision = Literal["fp32", "bf16", "int8", "nf4", "w8a8"]


def as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def require_number(
    name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = False
) -> None:
    fits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (fits and math.isfinite(value) and least <= value <= most):
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise LoraEnsError(f"{name} is {value!r}; it must be a {'whole ' * whole}number {span}.")


def require_one_of(name: str, value: Any, options: tuple[object, ...]) -> None:
    if value not in options:
        raise LoraEnsError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, options))}.")


@dataclass(frozen=True)
class Settings:
    def updated(self, **changes: Any) -> Self:
        known = [own.name for own in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise LoraEnsError(f"There is no setting {unknown[0]!r} here; choose from {', '.join(known)}.")
        return replace(self, **changes)

    def _number(self, name: str, least: float, most: float = math.inf, *, whole: bool = False) -> None:
        value = getattr(self, name)
        if value is None and getattr(type(self), name) is None:  # left to its default
            return
        require_number(name, value, least, most, whole=whole)
        # NumPy's numbers could not be saved as JSON.
        object.__setattr__(self, name, int(value) if whole else float(value))

    def _one_of(self, name: str, options: tuple[object, ...]) -> None:
        require_one_of(name, getattr(self, name), options)


@dataclass(frozen=True, kw_only=True)
class NewEnsemble(Settings):
    """The ensemble that a command makes.

    Args:
        out: The folder to write. Default: adapters/ and the name of the table or task.
        overwrite: Replace a finished ensemble there, once the new one is trained.
        backbone: A Hub id or a local folder. Default: openai-community/gpt2.
        precision: Of the backbone's weights. Default: fp32.
        members: How many adapters to train.
        seed: The first member's seed.
    """

    out: str | None = None
    overwrite: bool = False
    backbone: str | None = None
    precision: Precision | None = None
    members: int = 10
    seed: int = 0


@dataclass(frozen=True)
class AdapterSettings(Settings):
    """The shape of each new member.

    Args:
        rank: Rank of each LoRA update.
        alpha: The update is scaled by alpha / rank.
        dropout: Dropout on the adapters' input, in training only.
        target_modules: Endings of the layer names to adapt. Default: every linear layer of every block.
        read_context_once: Where examples have a context, let the frozen backbone read it once for all
            members (Activated LoRA). False adapts every token.
        read_prompt_once: Let it read the prompt too, so that members start just before the answer.
        chat: Wrap each example in the tokenizer's chat template, if it has one.
        half: Round the trained weights to float16, before calibration. Halves the size on disk.
        first_block: Adapt only the blocks from this one on, counting from 0. Default: all of them.
        shared_blocks: In so many of the lowest blocks, members train one adapter together, which reads a
            text once for all in answering. Default: none.
        preset: fast adapts only the upper blocks, shares blocks where there are no contexts, asks members
            adaptively, and lowers the precision.
    """

    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    target_modules: list[str] | None = None
    read_context_once: bool = True
    chat: bool = True
    half: bool = False
    first_block: int | None = None
    preset: Literal["fast"] | None = None
    read_prompt_once: bool = False
    shared_blocks: int | None = None

    def __post_init__(self) -> None:
        self._number("rank", 1, 1024, whole=True)
        self._number("alpha", 1e-6)
        self._number("first_block", 0, whole=True)
        self._number("shared_blocks", 0, whole=True)
        self._one_of("preset", (None, "fast"))
        self._number("dropout", 0, 0.99)
        for name in ("read_context_once", "read_prompt_once", "chat", "half"):
            self._one_of(name, (True, False))
        if isinstance(self.target_modules, str):
            raise LoraEnsError(f"target_modules must be a list, such as [{self.target_modules!r}].")

    def adapted_blocks(self, blocks: int) -> range:
        if self.first_block is None:
            return range(int(blocks * FAST_BARE_BLOCKS) if self.preset else 0, blocks)
        require_number("first_block", self.first_block, 0, blocks - 1, whole=True)
        return range(self.first_block, blocks)

    def shared(self, blocks: int) -> int:
        if self.shared_blocks is None:
            return 0
        require_number("shared_blocks", self.shared_blocks, 0, blocks - 1, whole=True)
        return self.shared_blocks


@dataclass(frozen=True)
class TrainSettings(Settings):
    """How members are trained.

    Args:
        epochs: Passes over the examples.
        batch_size: Examples in each member's step.
        learning_rate: AdamW's peak rate. It rises over the warm-up, then falls linearly to zero.
        warmup: Share of the steps over which the rate rises.
        weight_decay: AdamW's weight decay.
        max_grad_norm: Each member's gradient is clipped to this norm on its own.
        pass_tokens: Tokens in one forward and backward pass. Bounds memory; a step may take several passes.
            Default: 1,024, or 4,096 on a GPU.
        window_tokens: Tokens of frozen context held at once. Members shuffle within this window.
        gradient_checkpointing: Run each block again in the backward pass: less memory, more time.
        max_minutes: End in about this time, calibration included. The rate then falls to zero sooner.
        keep_best_epoch: Keep each member as it was after the epoch with its lowest validation loss.
        unanswerable: Where answers come from contexts, make this many unanswerable examples for each one.
        spans: Where answers are spans of their contexts, allow no others.
    """

    epochs: int = 3
    batch_size: int = 8
    learning_rate: float = 1e-3
    warmup: float = 0.05
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    pass_tokens: int | None = None
    window_tokens: int = 8192
    gradient_checkpointing: bool = False
    max_minutes: float | None = None
    keep_best_epoch: bool = True
    unanswerable: float = 0.3
    spans: bool = True

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "pass_tokens", "window_tokens"):
            self._number(name, 1, whole=True)
        self._number("learning_rate", 1e-12)
        self._number("max_minutes", 1e-4)
        for name in ("gradient_checkpointing", "keep_best_epoch", "spans"):
            self._one_of(name, (True, False))
        self._number("unanswerable", 0, 1)
        self._number("warmup", 0, 1)
        self._number("weight_decay", 0)
        self._number("max_grad_norm", 1e-12)


@dataclass(frozen=True)
class ClassifierSettings(Settings):
    """The members of a classifier.

    Args:
        backbone: An encoder or a causal model: a Hub id or a local folder.
        members: How many adapters to train. Each leaves out one of as many folds.
        seed: The first member's seed.
        rank: Rank of each LoRA update.
        first_block: Adapt the blocks from this one on, counting from 0. Default: the top half, or as
            little as a sixth for few rows or much text.
        epochs: Passes over the rows. Default: 4, or as few as 2 for many thousands of rows.
        batch_size: Rows in each step.
        learning_rate: AdamW's peak rate. Default: 1.5 over the backbone's width, and at most 0.004.
    """

    backbone: str = DEFAULT_ENCODER
    members: int = 10
    seed: int = 0
    rank: int = 8
    first_block: int | None = None
    epochs: int | None = None
    batch_size: int = 32
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        self._number("members", 2, MAX_MEMBERS, whole=True)
        self._number("rank", 1, 1024, whole=True)
        self._number("learning_rate", 1e-12)
        for name, least in {"seed": 0, "first_block": 0, "epochs": 1, "batch_size": 1}.items():
            self._number(name, least, whole=True)


@dataclass(frozen=True)
class AnswerSettings(Settings):
    """How answers are written and chosen.

    Args:
        max_new_tokens: Most tokens in an answer, its end marker included. Default: a quarter more than the
            longest training answer, and at least 32.
        temperature: 0 is greedy. Default: 0, but 1 for the estimator single_sampled.
        seed: Seeds the samples and the breaking of ties.
        estimator: ensemble, single (the first member) or single_sampled (ten samples of the first member).
        choose: vote takes the most common answer; likelihood, the one the members find likeliest on average.
            Default: the rule that calibration learned, if any; otherwise vote.
        batch_tokens: Most tokens whose keys and values are held at once. Bounds memory. Default: up to
            4,096, or 32,768 on a GPU.
        choices: The only answers allowed; each is scored, and none is written. Default: those given in
            training, if any. An empty list lets members write.
        schema: A JSON Schema to hold answers to. Default: the one from training, if any.
        adaptive: Ask three members first, and all only if those leave the answer in doubt. Default: only
            under the fast preset.
        prune: Leave unlikely choices unscored; each probability is then within 0.01 of exact. Default: yes,
            but not for ensembles from before version 0.5.
    """

    max_new_tokens: int | None = None
    temperature: float | None = None
    seed: int = 0
    estimator: Estimator = "ensemble"
    choose: Choice | None = None
    batch_tokens: int | None = None
    choices: list[str] | None = None
    schema: dict[str, Any] | None = None
    adaptive: bool | None = None
    prune: bool | None = None

    def __post_init__(self) -> None:
        for name in ("adaptive", "prune"):
            self._one_of(name, (True, False, None))
        self._number("batch_tokens", 1, whole=True)
        self._number("seed", 0, whole=True)
        self._one_of("estimator", get_args(Estimator))
        self._one_of("choose", (*get_args(Choice), None))
        self._number("max_new_tokens", 1, whole=True)
        self._number("temperature", 0)
        if self.choices is not None:
            object.__setattr__(self, "choices", _choices(self.choices))
        if hasattr(self.schema, "model_json_schema"):  # a Pydantic class
            object.__setattr__(self, "schema", self.schema.model_json_schema())  # type: ignore[union-attr]

    @property
    def sampling_temperature(self) -> float:
        return float(self.estimator == "single_sampled") if self.temperature is None else self.temperature


@dataclass(frozen=True)
class TextEncoding(Settings):
    """How a text file is encoded.

    Args:
        encoding: Such as utf-8, cp1251 or gbk. Default: as its bytes suggest.
    """

    encoding: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise LoraEnsError(f"encoding is {self.encoding!r}; it must be a name such as cp1251.") from error


@dataclass(frozen=True)
class Spelling(TextEncoding):
    """How a file writes its values, where it does not show.

    Args:
        decimal: The decimal mark: point or comma.
        day_first: Whether 01/02/2024 is the first of February.
    """

    decimal: Literal["point", "comma"] | None = None
    day_first: bool | None = None


def _choices(given: Any) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise LoraEnsError(f"choices is {given!r}; it must be a list, such as ['yes', 'no'].")
    choices = [str(choice) for choice in given]
    if broken := [choice for choice in choices if re.search("[\ud800-\udfff]", choice)]:
        raise LoraEnsError(f"The choice {broken[0][:40]!r} holds a broken character.")
    if (
        len({choice.strip() for choice in choices} - {""}) < len(choices)
        or len(choices) == 1
        or len(choices) > MAX_CHOICES
    ):
        raise LoraEnsError(
            f"choices must be from 2 to {MAX_CHOICES:,} different answers, none of them empty."
        )
    return choices
