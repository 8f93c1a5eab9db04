"""One call of `fit`, up to calibration: from examples to trained members and their manifest."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lora_ens.data import NO_ANSWER, Example, sample
from lora_ens.data.seen import remember, unseen
from lora_ens.data.splitting import split_validation
from lora_ens.data.tokenization.template import Encoder
from lora_ens.data.unanswerable import make_unanswerable
from lora_ens.engine import distributed
from lora_ens.engine.member import Member
from lora_ens.engine.preemption import pause
from lora_ens.engine.stack import blocks_in_common
from lora_ens.ensemble import classes, structuring, surveying
from lora_ens.ensemble.manifest import Manifest
from lora_ens.ensemble.roster import Roster
from lora_ens.settings import FAST_SHARED_BLOCKS, TrainSettings
from lora_ens.training.estimate import estimated_seconds
from lora_ens.training.schedule import Schedule
from lora_ens.training.trainer import Trainer

logger = logging.getLogger(__name__)

MIN_TRAINING_SHARE = 0.5  # of max_minutes, however much there is to calibrate on
# Examples in the validation loss. Between these, half as many as are trained on, to bound its cost.
MIN_VALIDATED, MAX_VALIDATED = 16, 200


class Fitted(NamedTuple):
    roster: Roster
    manifest: Manifest
    held_out: list[Example]


def encoder_for(roster: Roster, manifest: Manifest) -> Encoder:
    tokenizer, positions = roster.backbone.tokenizer, roster.backbone.positions
    return Encoder(tokenizer, positions, manifest.template, roster.invocation, manifest.max_new_tokens, pause)


def _with_fast_trunk(roster: Roster, manifest: Manifest) -> tuple[Roster, Manifest]:
    """New members under the fast preset. With contexts they do without: it ranks their errors worse."""
    adapter, backbone = manifest.adapter, roster.backbone
    if not adapter.preset or adapter.shared_blocks is not None or any(m.is_trained for m in roster.members):
        return roster, manifest
    adapter = replace(adapter, shared_blocks=int(backbone.depth * FAST_SHARED_BLOCKS))
    fresh = [Member.fresh(name, backbone, adapter) for name in roster.names]
    return roster.updated(fresh), replace(manifest, adapter=adapter)


def train(
    roster: Roster,
    manifest: Manifest,
    examples: list[Example],
    schema: Any,
    settings: TrainSettings,
    validation: Any,
    members: Sequence[str] | None,
    checkpoint: str | os.PathLike[str] | None,
    accelerator: Any,
) -> Fitted:
    if not any(example.context for example in examples):
        roster, manifest = _with_fast_trunk(roster, manifest)
    roster, manifest = structuring.for_chat(roster, manifest, examples)
    manifest, examples = structuring.for_json(manifest, examples, schema, encoder_for(roster, manifest))
    contexts = any(example.context for example in examples) and not manifest.template.chat
    if manifest.adapter.read_prompt_once:
        roster = roster.activated(encoder_for(roster, manifest).answer_marker())
    elif manifest.adapter.read_context_once and contexts:
        roster = roster.activated(encoder_for(roster, manifest).marker)
    # Everything is encoded before the split, so that an error numbers examples as the user does.
    answers = encoder_for(roster, manifest).answers([example.answers[0] for example in examples])
    manifest = replace(manifest, max_new_tokens=max(manifest.max_new_tokens, max(map(len, answers)) * 5 // 4))
    encoder = encoder_for(roster, manifest)
    encoder.require_room(encoder.prompts(examples), answers)
    extraction = surveying.extraction_for(examples, manifest, settings, len(encoder.excerpts))
    if encoder.excerpts and not extraction:
        logger.warning(
            "%d contexts are too long; each prompt gets the part that matches it best.", len(encoder.excerpts)
        )
    kept, held_out, why_none = split_validation(examples, validation, set(unseen(examples, manifest.seen)))
    encoder.prompts(held_out)
    given = [examples[n] for n in kept]
    validated = min(MAX_VALIDATED, max(MIN_VALIDATED, len(given) // 2))
    taught, checked = given, sample(held_out, validated, "validation loss")
    if extraction:
        taught, checked = (extraction.gold_windows(encoder, own) for own in (taught, checked))
    detector = surveying.detector_for(taught, given, manifest, roster.backbone, encoder)
    if extraction:
        if empty := sum(own.answers == NO_ANSWER for own in taught):
            logger.warning("%d examples have an empty answer, and will teach that there is none.", empty)
        taught, checked = (
            own + make_unanswerable(own, int(settings.unanswerable * len(own))) for own in (taught, checked)
        )
        extraction = replace(
            extraction, no_answer=extraction.no_answer or len(taught) > len(given) or empty > 0
        )
    prompts, answers = encoder.prompts(taught), encoder.answers([own.answers[0] for own in taught])
    fitting = [
        pair
        for pair in zip(encoder.prompts(checked), encoder.answers([own.answers[0] for own in checked]))
        if pair[0].length + len(pair[1]) - 1 <= encoder.positions
    ]

    learners = (roster if members is None else roster.only(members)).members
    shared = min(manifest.adapter.shared(roster.backbone.depth), blocks_in_common(learners))
    schedule = Schedule(prompts, [own.context for own in taught], settings)
    seconds = None
    if settings.max_minutes or logger.isEnabledFor(logging.INFO):
        each = -(-len(learners) // distributed.place()[1])
        training, an_example = estimated_seconds(roster.backbone, each, schedule, answers, settings.epochs)
        calibrating, limit = an_example * len(held_out), 60 * (settings.max_minutes or float("inf"))
        seconds = max(limit - calibrating, limit * MIN_TRAINING_SHARE)
        logger.info(
            "Training %d members on %d examples, with %d set aside to calibrate on: about %.0f min.",
            *(len(learners), len(kept), len(held_out), max(1, (min(training, seconds) + calibrating) / 60)),
        )
    prompts, answers = prompts + [own for own, _ in fitting], answers + [own for _, own in fitting]
    trainer = Trainer(
        roster.backbone, learners, prompts, answers, settings, accelerator, len(fitting), shared
    )
    trained = trainer.run(schedule, Path(checkpoint) if checkpoint else None, seconds)
    manifest = replace(
        manifest,
        training=settings,
        run=trainer.identity,
        seen=remember(given, manifest.seen),
        classes=classes.trained_classes(given, manifest.classes, bool(manifest.choices)),
        extraction=extraction,
        detector=detector,
        calibration=None,
        threshold=None,
        judge=None,
        why_uncalibrated=why_none,
    )
    return Fitted(
        roster.updated([m.halved() if manifest.adapter.half else m for m in trained]), manifest, held_out
    )
