"""From the members' raw predictions to responses, with all that calibration has learned."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from lora_ens.confidence.novelty import Novelty
from lora_ens.data import Example, Same
from lora_ens.data.tokenization.template import Encoder
from lora_ens.ensemble.conditions import Conditions, in_force, reranker_for
from lora_ens.ensemble.manifest import Manifest
from lora_ens.inference.extractive.deciding import decide
from lora_ens.inference.extractive.reranking import Reranker
from lora_ens.inference.prediction import DISTANCE, Field, Prediction, Sentence


class Answerer(NamedTuple):
    """An ensemble as it answers now."""

    predict: Callable[[Sequence[Example], Reranker | None], list[Prediction]]  # given a reranker
    same: Same
    now: Conditions
    encoder: Encoder
    may_rerank: bool  # the settings leave the choice among drafts open


def respond(manifest: Manifest, examples: Sequence[Example], answerer: Answerer) -> list[Prediction]:
    reranker, manifest = reranker_for(manifest, answerer.now), in_force(manifest, answerer.now)

    def predict(rows: Sequence[Example]) -> list[Prediction]:
        raw = answerer.predict(rows, reranker)
        return list(map(manifest.calibration.apply, raw, rows)) if manifest.calibration else raw

    if extraction := manifest.extraction:
        windows = extraction.windows(answerer.encoder, examples)
        answers = iter(predict([window.example for own in windows for window in own]))
        predictions = [decide(list(islice(answers, len(own))), own, answerer.same) for own in windows]
    else:
        predictions = predict(examples)
    if (detector := manifest.detector) and detector.precision == answerer.now["precision"]:
        predictions = [_with_novelty(p, detector.novelty) for p in predictions]
    if threshold := manifest.threshold:
        predictions = [replace(p, abstain=threshold.abstains(p)) for p in predictions]
    return predictions


def _with_novelty(prediction: Prediction, novelty: Novelty) -> Prediction:
    share, unfamiliar, weight = novelty.familiarity(prediction.measures[DISTANCE])

    def lowered[T: (Prediction, Field, Sentence)](own: T) -> T:
        return replace(own, confidence=own.confidence and own.confidence * weight)

    chosen, *drafts = (
        replace(lowered(p), novelty=share, unfamiliar=unfamiliar) for p in (prediction, *prediction.drafts)
    )
    fields = prediction.fields and {name: lowered(own) for name, own in prediction.fields.items()}
    sentences = prediction.sentences and list(map(lowered, prediction.sentences))
    return replace(chosen, drafts=drafts, abstain=unfamiliar or None, fields=fields, sentences=sentences)


def with_familiarity(manifest: Manifest, scored: Sequence[Prediction], now: Conditions) -> list[Prediction]:
    """For a `Judge`: each confidence is what the input's novelty leaves of 1."""
    if not ((detector := manifest.detector) and detector.precision == now["precision"]):
        return list(scored)
    return [_with_novelty(replace(p, confidence=1.0), detector.novelty) for p in scored]


def as_typed(prediction: Prediction, example: Example) -> Prediction:
    """With its offsets in the context as the user gave it."""
    excerpt, span = (
        own and (example.typed_offset(own[0]), example.typed_offset(own[1]))
        for own in (prediction.excerpt, prediction.span)
    )
    return replace(prediction, excerpt=excerpt, span=span)
