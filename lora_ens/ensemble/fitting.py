"""One call of `fit`, up to calibration: from examples to trained members and their manifest."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lora_ens.data import Example
from lora_ens.data.seen import remember, unseen
from lora_ens.data.splitting import split_validation
from lora_ens.data.tokenization.template import Encoder
from lora_ens.engine import distributed
from lora_ens.engine.preemption import pause
from lora_ens.ensemble import classes
from lora_ens.ensemble.manifest import Manifest
from lora_ens.ensemble.roster import Roster
from lora_ens.settings import TrainSettings
from lora_ens.training.estimate import estimated_seconds
from lora_ens.training.schedule import Schedule
from lora_ens.training.trainer import Trainer

logger = logging.getLogger(__name__)

MIN_TRAINING_SHARE = 0.5  # of max_minutes, however much there is to calibrate on


class Fitted(NamedTuple):
    roster: Roster
    manifest: Manifest
    held_out: list[Example]


def encoder_for(roster: Roster, manifest: Manifest) -> Encoder:
    tokenizer, positions = roster.backbone.tokenizer, roster.backbone.positions
    return Encoder(tokenizer, positions, manifest.template, roster.invocation, manifest.max_new_tokens, pause)


def train(
    roster: Roster,
    manifest: Manifest,
    examples: Sequence[Example],
    settings: TrainSettings,
    validation: Any,
    members: Sequence[str] | None,
    checkpoint: str | os.PathLike[str] | None,
    accelerator: Any,
) -> Fitted:
    if manifest.adapter.read_context_once and any(example.context for example in examples):
        roster = roster.activated(encoder_for(roster, manifest).marker)
    # Everything is encoded before the split, so that an error numbers examples as the user does.
    answers = encoder_for(roster, manifest).answers([example.answers[0] for example in examples])
    manifest = replace(manifest, max_new_tokens=max(manifest.max_new_tokens, max(map(len, answers)) * 5 // 4))
    encoder = encoder_for(roster, manifest)
    prompts = encoder.prompts(examples)
    encoder.require_room(prompts, answers)
    if encoder.excerpts:
        logger.warning(
            "%d contexts are too long; each prompt gets the part that matches it best.", len(encoder.excerpts)
        )
    kept, held_out, why_none = split_validation(examples, validation, set(unseen(examples, manifest.seen)))
    encoder.prompts(held_out)
    prompts, answers = [prompts[n] for n in kept], [answers[n] for n in kept]

    learners = (roster if members is None else roster.only(members)).members
    schedule = Schedule(prompts, [examples[n].context for n in kept], settings)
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
    trainer = Trainer(roster.backbone, learners, prompts, answers, settings, accelerator)
    trained = trainer.run(schedule, Path(checkpoint) if checkpoint else None, seconds)
    manifest = replace(
        manifest,
        training=settings,
        run=trainer.identity,
        seen=remember((examples[n] for n in kept), manifest.seen),
        classes=classes.trained_classes(
            [examples[n] for n in kept], manifest.classes, bool(manifest.choices)
        ),
        calibration=None,
        threshold=None,
        why_uncalibrated=why_none,
    )
    return Fitted(
        roster.updated([m.halved() if manifest.adapter.half else m for m in trained]), manifest, held_out
    )
