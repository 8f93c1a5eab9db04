"""One response from the answers found in a context's windows: the best of them, or no answer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from lora_ens.data import Same
from lora_ens.inference.extractive.passage import passage_of
from lora_ens.inference.extractive.reading import Window
from lora_ens.inference.prediction import ANSWER_LOGIT, ANSWERABLE, Prediction

UNCALIBRATED_SHIFT = 1.0  # of the logit, since unanswerable examples are commoner in training than in use


def _answerable(p: Prediction) -> float | None:
    if ANSWER_LOGIT not in p.measures:
        return None
    if not p.answer.strip():
        return 0.0
    if ANSWERABLE in p.measures:
        return p.measures[ANSWERABLE]
    return float(expit(p.measures[ANSWER_LOGIT] + UNCALIBRATED_SHIFT))


def _weighed(p: Prediction, answerable: float | None, right: float) -> Prediction:
    """`right` is the probability that there is an answer, and that it is this one."""
    if answerable is None:
        return replace(p, confidence=None if p.confidence is None else right)
    p = replace(p, measures=p.measures | {ANSWERABLE: answerable}, no_answer=answerable < 0.5)
    if p.no_answer:
        p, right = replace(p, answer="", cut_off=False, span=None), 1 - answerable
    return replace(p, confidence=None if p.confidence is None else right)


def _placed(p: Prediction, window: Window) -> Prediction:
    """With offsets in the whole context."""
    example = window.example
    skipped, outer = (p.excerpt or (0,))[0], (window.span or (0,))[0]
    span = passage_of(example.context[slice(*p.excerpt or (None,))], example.prompt).locate(p.answer)
    return replace(
        p,
        span=span and (outer + skipped + span[0], outer + skipped + span[1]),
        excerpt=(outer + p.excerpt[0], outer + p.excerpt[1]) if p.excerpt else window.span,
    )


def decide(answers: Sequence[Prediction], windows: Sequence[Window], same: Same) -> Prediction:
    """Each answer's `confidence` assumes that its window has one. Bayes' rule weighs the windows.

    Where members never learned to give no answer, their trust in an answer stands in for that judgement.
    """
    trust = np.array([(p.likelihood if p.confidence is None else p.confidence) * p.is_whole for p in answers])
    judged = _answerable(answers[0]) is not None
    answerable = np.clip(
        np.array(list(map(_answerable, answers)), float) if judged else trust, 1e-9, 1 - 1e-9
    )
    priors = np.array([window.prior for window in windows])
    odds = answerable / (1 - answerable) * priors / priors.max()
    # The best window alone says whether there is an answer. In a mean, many others would drown it.
    shares = odds / odds.sum() * odds.max() / (odds.max() + judged)
    totals: dict[str, float] = {}  # overlapping windows find one answer twice
    for p, right in zip(answers, shares * trust):
        key = next((own for own in totals if same(own, p.answer)), p.answer) if right > 1e-4 else p.answer
        totals[key] = totals.get(key, 0) + right
    text = max(totals, key=totals.__getitem__)
    best = max(range(len(answers)), key=lambda n: (answers[n].answer == text, shares[n]))
    drafts = [
        own if (found := _answerable(own)) is None else _weighed(own, found, found * (own.confidence or 0))
        for own in answers[best].drafts
    ]
    chosen = replace(_placed(answers[best], windows[best]), drafts=drafts)
    return _weighed(chosen, float(shares.sum()) if judged else None, float(totals[text]))
