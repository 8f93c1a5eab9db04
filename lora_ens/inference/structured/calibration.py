"""The probability that a field is right."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lora_ens.confidence.calibration import Calibrator, CannotCalibrate
from lora_ens.data import Example
from lora_ens.data.structure import by_name, parsed
from lora_ens.inference.prediction import Prediction

MEASURES = ("votes", "likelihood", "log_likelihood", "logit", "peak_entropy", "answer_likelihood")

Calibrators = list[Calibrator | None]  # for fields that have a value, and for those that have none


def golds_of(example: Example) -> list[dict]:
    return [by_name(parsed(own)) for own in example.answers]


def fit_fields(predictions: Sequence[Prediction], examples: Sequence[Example]) -> Calibrators:
    rows = [
        (own, any(gold.get(name) == own.value for gold in golds))
        for p, golds in zip(predictions, map(golds_of, examples))
        for name, own in (p.fields or {}).items()
    ]
    found: Calibrators = [None, None]
    for absent in (False, True):
        with suppress(CannotCalibrate):
            pairs = [(own.measures, right) for own, right in rows if (own.value is None) == absent]
            found[absent] = Calibrator.fit(
                [own for own, _ in pairs], [own for _, own in pairs], usual=MEASURES
            )
    return found


def with_field_confidence(p: Prediction, calibrators: Calibrators) -> Prediction:
    if not (p.fields and calibrators):
        return p
    fields = dict(p.fields)
    for name, own in fields.items():
        if calibrator := calibrators[own.value is None]:
            fields[name] = replace(own, confidence=float(calibrator([own.measures])[0]))
    return replace(p, fields=fields)
