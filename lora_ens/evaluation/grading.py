"""An ensemble's answers to labelled examples, graded."""

import logging
from collections.abc import Sequence

from lora_ens.answer_metrics import AnswerMetrics
from lora_ens.data import Example, digest
from lora_ens.ensemble.model import LoraEnsemble
from lora_ens.evaluation.rows import GREEDY, SAMPLED, TEN_SAMPLES, Evaluation, Graded, Row

logger = logging.getLogger(__name__)

DECODINGS: dict[str, dict] = {
    GREEDY: {},
    SAMPLED: {"temperature": 1.0, "choose": "vote"},
    TEN_SAMPLES: {"estimator": "single_sampled", "choose": "vote"},
}


def evaluate_examples(
    ensemble: LoraEnsemble, examples: Sequence[Example], name: str, settings: dict
) -> Evaluation:
    """Of a user's own examples, with no ladder."""
    note = ""
    if seen := ensemble.calibrated_on(examples):
        note = f"Confidence was learned from {seen:,} of these examples, so it looks better than it is."
        logger.warning(note)
    why = ensemble.why_no_confidence(**settings)
    about = describe_run(ensemble, name, note, why, settings | {"part": "labelled"})
    return Evaluation(about, answer_rows(ensemble, [(None, own) for own in examples], GREEDY, settings))


def describe_run(ensemble: LoraEnsemble, task: str, note: str, why: str | None, settings: dict) -> dict:
    model = {"backbone": ensemble.backbone.name, "members": ensemble.members, "match": ensemble.match}
    return {"task": task, **model, "note": note, "why_no_confidence": why, "settings": settings}


def answer_rows(
    ensemble: LoraEnsemble, asked: Sequence[tuple[str | None, Example]], decoding: str, settings: dict
) -> list[Row]:
    logger.info("Answering %d questions%s.", len(asked), "" if decoding == GREEDY else f": {decoding}")
    predictions = ensemble.predict([example for _, example in asked], **settings | DECODINGS[decoding])
    # Each row's chosen answer, then its members'.
    answers = [
        (p, example) for chosen, (_, example) in zip(predictions, asked) for p in (chosen, *chosen.drafts)
    ]
    scores = AnswerMetrics(keep_in_memory=True).compute(
        predictions=[p.answer for p, _ in answers],
        references=[list(example.answers) for _, example in answers],
        match=ensemble.match,
        average=False,
    )
    graded = (
        Graded(
            p.answer,
            right,
            f1,
            p.cut_off,
            p.confidence,
            p.measures,
            p.abstain,
            (p.choices or {}).get(p.answer),
            p.unfamiliar,
            p.no_answer,
            {name: own.confidence for name, own in p.fields.items()} if p.fields else None,
        )
        for (p, _), right, f1 in zip(answers, scores["exact_match"], scores["f1"])
    )
    return [
        Row(
            step=step,
            decoding=decoding,
            group=digest(example.group)[:12],
            kind=example.kind,
            prompt=example.prompt,
            golds=list(example.answers),
            tokens=p.token_probabilities,
            chosen=next(graded),
            members=[next(graded) for _ in p.drafts],
            sentences=[(s.text, s.confidence) for s in p.sentences or () if s.confidence is not None] or None,
        )
        for p, (step, example) in zip(predictions, asked)
    ]
