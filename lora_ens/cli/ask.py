"""`lora-ens ask`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from lora_ens.cli.loading import Loading, is_classifier
from lora_ens.cli.output import Output, harmless
from lora_ens.cli.startup import spare_compiler
from lora_ens.data import read_examples
from lora_ens.inference.prediction import Prediction
from lora_ens.settings import AnswerSettings, Settings

if TYPE_CHECKING:
    from lora_ens.classifier.records import Assessment

DOUBTFUL_BELOW = 0.7
SHADED = "black on yellow"
CHOICES_SHOWN = WORDS_SHOWN = 5


@dataclass(frozen=True)
class Ask(Settings):
    """What to ask.

    Args:
        ensemble: Its folder or Hub id.
        prompt: The prompt.
        context: A passage to answer from or, for a classifier of two columns, the first.
    """

    ensemble: str
    prompt: str
    context: str = ""


Facts = Iterator[tuple[str, Text | str]]


def _trust(p: "Prediction | Assessment", why: str | None = None) -> Facts:
    yield "Confidence", f"none. {why}" if p.confidence is None else f"{p.confidence:.2f}"
    if p.unfamiliar:
        yield "Unfamiliar", "this input is unlike those on which confidence was checked"
    if p.abstain is not None:
        yield "Decision", Text("pass it to a person", "red") if p.abstain else Text("accept", "green")
    yield "Votes", ", ".join(f"{own} x{count}" for own, count in Counter(map(repr, p.samples)).most_common())
    if p.choices:
        likeliest = Counter(p.choices).most_common(CHOICES_SHOWN)
        yield "Choices", ", ".join(f"{label!r} {share:.2f}" for label, share in likeliest)


def _label_facts(p: "Assessment", words: list[tuple[str, float]]) -> Facts:
    labels = p.answer if isinstance(p.answer, list) else [p.answer]
    yield "Answer", Text(harmless(", ".join(map(str, labels))) or "no label", "bold")
    yield from _trust(p)
    strongest = sorted(words, key=lambda own: -abs(own[1]))[:WORDS_SHOWN]
    yield "Words", ", ".join(f"{word[:40]!r} {gain:+z.2f}" for word, gain in strongest)


def _facts(p: Prediction, why: str | None, context: str) -> Facts:
    answer = "none in this context" if p.no_answer else harmless(p.answer) + " (cut off)" * p.cut_off
    rated = [(own.text, own.confidence) for own in p.sentences or () if own.confidence is not None]
    shaded = [(harmless(text), SHADED if own < DOUBTFUL_BELOW else "bold") for text, own in rated]
    whole = Text(answer, "italic" if p.no_answer else "bold")
    yield "Answer", Text.assemble(*shaded, " (cut off)" * p.cut_off) if shaded else whole
    if p.span:
        yield "Span", f"characters {p.span[0]:,} to {p.span[1]:,}"
    yield from _trust(p, why)
    for name, own in (p.fields or {}).items():
        if own.value is not None or (own.confidence is not None and own.confidence < DOUBTFUL_BELOW):
            yield (
                f"  {harmless(name)}",
                f"{own.value!r}" + ("" if own.confidence is None else f" {own.confidence:.2f}"),
            )
    tokens = [(repr(token), probability) for token, probability in p.token_probabilities]
    if not p.cut_off:
        tokens[-1] = "the end", tokens[-1][1]
    if rated:
        doubtful = [f"{text.strip()!r} {own:.2f}" for text, own in rated if own < DOUBTFUL_BELOW]
        yield "Doubtful", "\n".join(doubtful) or "no sentence"
    elif not p.no_answer:
        doubtful = [f"{token} {own:.2f}" for token, own in tokens if own < DOUBTFUL_BELOW]
        yield "Doubtful", ", ".join(doubtful) or "no token"
    if p.excerpt:
        yield "Excerpt", f"characters {p.excerpt[0]:,} to {p.excerpt[1]:,} of the context's {len(context):,}"


def _table(facts: Facts) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for name, value in facts:
        table.add_row(Text(name, "dim"), Text(value) if isinstance(value, str) else value)
    return table


def main(plan: Ask, answering: AnswerSettings, loading: Loading, output: Output) -> None:
    """Answer one prompt, with its confidence, the members' votes and the tokens or words that matter."""
    examples = read_examples([{"prompt": plan.prompt, "context": plan.context}], labelled=False)
    classifies = is_classifier(plan.ensemble)
    spare_compiler()
    if classifies:
        from lora_ens.classifier.texts import cells_of

        model = loading.classifier(plan.ensemble, answering)
        [own], words = (
            model.assess([text := cells_of(examples[0], model.fitted_.columns)]),
            model.explain(text),
        )
        return output.show(
            own.summary() | {"samples": own.samples, "words": words}, _table(_label_facts(own, words))
        )
    ensemble, settings = loading.ensemble(plan.ensemble), asdict(answering)
    [p], why = ensemble.predict(examples, **settings), ensemble.why_no_confidence(**settings)
    record = p.summary() | {"samples": p.samples, "tokens": p.token_probabilities, "why_no_confidence": why}
    output.show(record, _table(_facts(p, why, plan.context)))
