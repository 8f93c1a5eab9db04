"""`lora-ens ask`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from lora_ens.cli.loading import Loading
from lora_ens.cli.output import Output, harmless
from lora_ens.data import read_examples
from lora_ens.inference.prediction import Prediction
from lora_ens.settings import AnswerSettings, Settings

DOUBTFUL_BELOW = 0.7
CHOICES_SHOWN = 5


@dataclass(frozen=True)
class Ask(Settings):
    """What to ask.

    Args:
        ensemble: Its folder or Hub id.
        prompt: The prompt.
        context: A passage to answer from.
    """

    ensemble: str
    prompt: str
    context: str = ""


def _facts(p: Prediction, why: str | None, context: str) -> Iterator[tuple[str, Text | str]]:
    answer = "none in this context" if p.no_answer else harmless(p.answer) + " (cut off)" * p.cut_off
    yield "Answer", Text(answer, "italic" if p.no_answer else "bold")
    if p.span:
        yield "Span", f"characters {p.span[0]:,} to {p.span[1]:,}"
    yield "Confidence", f"none. {why}" if p.confidence is None else f"{p.confidence:.2f}"
    if p.unfamiliar:
        yield "Unfamiliar", "this input is unlike those on which confidence was checked"
    if p.abstain is not None:
        yield "Decision", Text("pass it to a person", "red") if p.abstain else Text("accept", "green")
    yield "Votes", ", ".join(f"{answer!r} x{count}" for answer, count in Counter(p.samples).most_common())
    if p.choices:
        yield (
            "Choices",
            ", ".join(
                f"{label!r} {share:.2f}" for label, share in Counter(p.choices).most_common(CHOICES_SHOWN)
            ),
        )
    tokens = [(repr(token), probability) for token, probability in p.token_probabilities]
    if not p.cut_off:
        tokens[-1] = "the end", tokens[-1][1]
    if not p.no_answer:
        doubtful = [f"{token} {own:.2f}" for token, own in tokens if own < DOUBTFUL_BELOW]
        yield "Doubtful", ", ".join(doubtful) or "no token"
    if p.excerpt:
        yield "Excerpt", f"characters {p.excerpt[0]:,} to {p.excerpt[1]:,} of the context's {len(context):,}"


def _table(facts: Iterator[tuple[str, Text | str]]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for name, value in facts:
        table.add_row(Text(name, "dim"), Text(value) if isinstance(value, str) else value)
    return table


def main(plan: Ask, answering: AnswerSettings, loading: Loading, output: Output) -> None:
    """Answer one prompt, with its confidence, the members' votes and the doubtful tokens."""
    examples = read_examples([{"prompt": plan.prompt, "context": plan.context}], labelled=False)
    ensemble, settings = loading.ensemble(plan.ensemble), asdict(answering)
    [p], why = ensemble.predict(examples, **settings), ensemble.why_no_confidence(**settings)
    record = p.summary() | {"samples": p.samples, "tokens": p.token_probabilities, "why_no_confidence": why}
    output.show(record, _table(_facts(p, why, plan.context)))
