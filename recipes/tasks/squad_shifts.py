"""SQuAD's questions under shift: without their answers, in long documents, and in another language."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from lora_ens.data import NO_ANSWER, Example, grouped, sample, stream, without_answer

DOCUMENT_WORDS, DOCUMENT_QUESTIONS = 4000, 500


def with_other_passages(examples: Sequence[Example], same_article: bool) -> list[Example]:
    """Each passage's questions under the next that suits. One whose answer stands there too is left out."""
    groups, moved = grouped(examples, lambda example: example.context), []
    for index, group in enumerate(groups):
        later = (groups[(index + step) % len(groups)][0] for step in range(1, len(groups)))
        if other := next((own for own in later if (own.kind == group[0].kind) == same_article), None):
            moved += [
                replace(example, context=other.context, answers=NO_ANSWER)
                for example in group
                if not any(answer.lower() in other.context.lower() for answer in example.answers)
            ]
    return moved


def of(examples: Sequence[Example], v2: Sequence[Example]) -> dict[str, list[Example]]:
    articles = {example.kind for example in examples}
    kinds = {
        "another passage of the article": with_other_passages(examples, same_article=True),
        "the answer's sentence removed": list(filter(None, map(without_answer, examples))),
        "SQuAD 2.0": sample([example for example in v2 if example.kind in articles], None, "v2"),
        "4,000-word documents": in_documents(examples),
    }
    return {name: own for name, own in kinds.items() if own}


def in_documents(examples: Sequence[Example]) -> list[Example]:
    """Each passage at a random place among others of its article, and then of other articles.

    Like the ladder's steps, it keeps one gold answer, so that it compares with the step "hold-out".
    """
    articles = {example.context: example.kind for example in examples}

    @cache
    def document(own: str) -> str:
        random, passages, words = stream("document", own), [own], len(own.split())
        for passage in sorted(articles, key=lambda other: articles[other] != articles[own]):
            if passage != own and words < DOCUMENT_WORDS:
                passages.insert(random.integers(len(passages) + 1), passage)
                words += len(passage.split())
        return "\n\n".join(passages)

    return [
        replace(e, context=document(e.context), answers=e.answers[:1]) for e in examples[:DOCUMENT_QUESTIONS]
    ]


def german() -> list[Example]:
    """Model-written, about people and places that do not exist."""
    passages = json.loads(Path(__file__).with_name("german.json").read_bytes())
    return [
        Example(prompt, (answer,), passage["context"], "German")
        for passage in passages
        for prompt, answer in passage["questions"].items()
    ]
