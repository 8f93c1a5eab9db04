"""What a calibration or a threshold depends on, and whether that still holds."""

from dataclasses import replace
from typing import Any

from lora_ens.data import digest
from lora_ens.data.matching import Match, identify
from lora_ens.ensemble.manifest import Manifest
from lora_ens.inference.extractive.reranking import Reranker
from lora_ens.settings import AnswerSettings

Conditions = dict[str, Any]

LEARNED = "learned"  # the condition "choose" of a calibration that has a reranker


def conditions(
    manifest: Manifest, members: str, precision: str, match: Match, settings: AnswerSettings
) -> Conditions:
    """All that a calibration depends on. `members` is their checksum."""
    now = {
        "members": members,
        "precision": precision,
        "match": identify(match),
        "estimator": settings.estimator,
        "temperature": settings.sampling_temperature,
        "choose": settings.choose or LEARNED,
        "choices": settings.choices and sorted(settings.choices),
        "schema": None if settings.schema is None else digest(settings.schema),
        "adaptive": settings.adaptive or None,
    }
    return now if settings.choose or reranker_for(manifest, now) else now | {"choose": "vote"}


def why_no_confidence(manifest: Manifest, now: Conditions, choose: str | None) -> str | None:
    calibration = manifest.calibration
    if calibration is None:
        return manifest.why_uncalibrated
    causes = changed(calibration.conditions, now)
    if calibration.reranker and not choose:  # it lapses with the rest, and is no cause
        causes = [name for name in causes if name != "choose"]
    return f"It was calibrated before a change of {' and '.join(causes)}." if causes else None


def why_no_threshold(manifest: Manifest, now: Conditions) -> str | None:
    if manifest.threshold is None:
        return "No threshold is set. Calibrate with max_error."
    causes = changed(manifest.threshold.conditions, now)
    return f"The threshold was set before a change of {' and '.join(causes)}." if causes else None


def changed(saved: Conditions, now: Conditions) -> list[str]:
    if isinstance(rule := saved.get("match"), dict) and isinstance(now["match"], dict):
        saved = saved | {"match": now["match"] | rule}  # up to format version 3, only its name was kept
    return [name for name, value in now.items() if saved.get(name) != value]


def in_force(manifest: Manifest, now: Conditions) -> Manifest:
    """Without what was learned under other conditions."""
    parts = {"calibration": manifest.calibration, "threshold": manifest.threshold}
    void: dict[str, Any] = {name: None for name, own in parts.items() if own and changed(own.conditions, now)}
    if now["choices"] or now["schema"]:  # such an answer is no extract
        void["extraction"] = None
    return replace(manifest, **void)


def reranker_for(manifest: Manifest, now: Conditions) -> Reranker | None:
    calibration = in_force(manifest, now).calibration
    return calibration.reranker if calibration else None
