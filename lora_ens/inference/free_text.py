"""Doubt about free text: semantic entropy over the members' answers, and a confidence for each sentence."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import entr, softmax

from lora_ens.confidence.calibration import Calibrator, CannotCalibrate
from lora_ens.data import Example, Same
from lora_ens.data.matching import same_meaning, supports
from lora_ens.data.spans import sentences
from lora_ens.data.tokenization.template import Encoder
from lora_ens.inference.parts import part_measures
from lora_ens.inference.prediction import SEMANTIC_ENTROPY, Prediction, Sentence

SENTENCE_MEASURES = ("votes", "likelihood", "log_likelihood", "token_log_likelihood", "peak_entropy")


def semantic_entropy(drafts: Sequence[Prediction], same: Same) -> float:
    """Over meanings, each weighed by its drafts' length-normalised likelihoods (Farquhar et al. 2024)."""
    weights = softmax([own.measures["token_log_likelihood"] for own in drafts])
    meanings: dict[str, float] = {}
    for draft, weight in zip(drafts, weights):
        first = next((own for own in meanings if same(own, draft.answer)), draft.answer)
        meanings[first] = meanings.get(first, 0) + weight
    return max(0.0, float(entr(np.array(list(meanings.values()))).sum()))


def with_free_text_measures(p: Prediction, same: Same, encoder: Encoder) -> Prediction:
    if same is same_meaning:
        drafts = [replace(own, measures=own.measures | {SEMANTIC_ENTROPY: 0.0}) for own in p.drafts]
        p = replace(
            p, measures=p.measures | {SEMANTIC_ENTROPY: semantic_entropy(drafts, same)}, drafts=drafts
        )
    starts = [start for start, end in sentences(p.answer) if p.answer[start:end].strip()]
    if len(starts) < 2:
        return p
    measure, found = part_measures(p, encoder), []
    for start, end in zip([0, *starts[1:]], [*starts[1:], len(p.answer)]):
        text = p.answer[start:end]
        votes = float(np.mean([supports(same, own.answer, text) for own in p.drafts]))
        found.append(Sentence(text, None, measure((start, start + len(text.rstrip())), 0) | {"votes": votes}))
    return replace(p, sentences=found)


def fit_sentences(
    predictions: Sequence[Prediction], examples: Sequence[Example], same: Same
) -> Calibrator | None:
    """A sentence is right if a gold answer supports it."""
    rows = [(own, example) for p, example in zip(predictions, examples) for own in p.sentences or ()]
    right = [any(supports(same, gold, own.text) for gold in example.answers) for own, example in rows]
    with suppress(CannotCalibrate):
        return Calibrator.fit(
            [own.measures for own, _ in rows], right, usual=SENTENCE_MEASURES, few=["votes", "likelihood"]
        )
    return None


def with_sentence_confidence(p: Prediction, calibrator: Calibrator | None) -> Prediction:
    if not (p.sentences and calibrator):
        return p
    found = calibrator([own.measures for own in p.sentences]).tolist()
    return replace(p, sentences=[replace(own, confidence=value) for own, value in zip(p.sentences, found)])
