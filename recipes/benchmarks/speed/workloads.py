"""The jobs that the speed benchmark times."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lora_ens.data import Example, grouped
from tasks import load_task
from tasks.task import Source

ONE_AT_A_TIME, MANY_PROMPTS = 8, 1000
ANSWER_TOKENS, LONG_ANSWER_TOKENS = 32, 100  # at most
OTHER_BACKBONE = "HuggingFaceTB/SmolLM2-135M"
LONG_CONTEXT_CHARACTERS = 4200  # about 900 tokens
# Settings of `fit`: the given examples alone, and free decoding.
AS_THE_PEERS: dict[str, Any] = {"validation": None, "unanswerable": 0, "spans": False}


class Workload(NamedTuple):
    label: str
    calls: Sequence[Sequence[Example]]
    backbone: str
    members: int
    # Members learn these first, so that they answer at a natural length. With none they are random: they
    # disagree, which is our worst case, and write up to max_new_tokens.
    lessons: tuple[Example, ...] = ()
    max_new_tokens: int = ANSWER_TOKENS
    training: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.calls))

    @property
    def ensembles(self) -> str:
        """Names the folder of those that it runs. Workloads with the same lessons share one."""
        return self.label.partition(",")[0] if self.lessons else self.label

    @property
    def has_contexts(self) -> bool:
        return bool(self.calls[0][0].context)


def workloads(name: str, data: str | None, backbone: str, members: int, size: int) -> Iterator[Workload]:
    if name == "shapes":
        yield from _shapes(data, backbone, members)
        return
    squad = name == "squad"
    label = "SQuAD" if squad else "Short prompts"
    task = load_task(Source(name, data if squad else None, size))
    base, questions = (
        Workload(label, [], backbone, members, tuple(task.training), ANSWER_TOKENS),
        task.tuning[:size],
    )
    yield base._replace(label=f"{label}, training", calls=[task.training], training=True)
    yield base._replace(label=f"{label}, answer and score", calls=[questions])
    if not squad:
        yield base._replace(label=f"{label}, one at a time", calls=[[q] for q in questions[:ONE_AT_A_TIME]])
        yield Workload(
            f"{LONG_ANSWER_TOKENS}-token answers",
            [questions[:ONE_AT_A_TIME]],
            backbone,
            members,
            (),
            LONG_ANSWER_TOKENS,
        )


def _shapes(data: str | None, backbone: str, members: int) -> Iterator[Workload]:
    short = load_task(Source("arithmetic", None, MANY_PROMPTS)).training
    questions = load_task(Source("squad", data, 1)).tuning
    passages = grouped(questions, lambda example: example.context)
    text = " ".join(own[0].context for own in passages[:50])
    long = [
        replace(q, context=text[n // 5 * 100 :][:LONG_CONTEXT_CHARACTERS])
        for n, q in enumerate(questions[:10])
    ]

    def shape(label: str, examples: Sequence[Example]) -> Workload:
        return Workload(label, [examples], backbone, members, max_new_tokens=6)

    yield shape("One question a context", [own[0] for own in passages[:16]])
    yield shape("900-token contexts", long)
    yield shape("Many short prompts, few members", short)._replace(members=2)
    yield shape("Many members", questions[:10])._replace(members=40)
    yield shape("SmolLM2-135M", questions[:20])._replace(backbone=OTHER_BACKBONE)
