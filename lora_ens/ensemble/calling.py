"""One call of an ensemble: its members and manifest at that moment, under the call's settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lora_ens.confidence import selection
from lora_ens.data import Example
from lora_ens.data.matching import Match, matcher
from lora_ens.data.seen import unseen
from lora_ens.ensemble import answering, classes, conditions
from lora_ens.ensemble.fitting import encoder_for
from lora_ens.ensemble.manifest import Manifest
from lora_ens.ensemble.roster import Roster
from lora_ens.inference.extractive.reranking import Reranker
from lora_ens.inference.pipeline import Pipeline
from lora_ens.inference.prediction import Prediction
from lora_ens.inference.runner import Runner
from lora_ens.settings import AnswerSettings


class Call:
    def __init__(self, roster: Roster, manifest: Manifest, match: Match, given: dict[str, Any]) -> None:
        self.roster, self.manifest, self.match = roster, manifest, match
        chosen = AnswerSettings().updated(**given)
        choices = manifest.choices if chosen.choices is None and chosen.schema is None else chosen.choices
        self.settings = replace(
            chosen,
            max_new_tokens=chosen.max_new_tokens or manifest.max_new_tokens,
            choices=choices or None,
            adaptive=manifest.adaptive if chosen.adaptive is None else chosen.adaptive,
            prune=manifest.prune if chosen.prune is None else chosen.prune,
        )

    @property
    def now(self) -> conditions.Conditions:
        members, precision = self.roster.checksum, self.roster.backbone.precision
        return conditions.conditions(self.manifest, members, precision, self.match, self.settings)

    def pipeline(self, examples: Sequence[Example], first: int = 1) -> Pipeline:
        roster, settings = self.roster, self.settings
        members = len(roster.members) if settings.estimator == "ensemble" else 1
        runner = Runner(roster.backbone, roster.stack, members, settings.batch_tokens)
        return Pipeline(
            runner, encoder_for(roster, self.manifest), settings, examples, first, self.manifest.detector
        )

    def answerer(self) -> answering.Answerer:
        settings, manifest, same = self.settings, self.manifest, matcher(self.match)
        structured = manifest.structure or settings.schema is not None

        def predict(examples: Sequence[Example], reranker: Reranker | None) -> list[Prediction]:
            pipeline = self.pipeline(examples)
            if choices := settings.choices:
                return pipeline.choose(choices, classes.are_trained(choices, manifest.classes))
            return pipeline.generate(
                same, reranker, None if structured else manifest.extraction, manifest.structure
            )

        may_rerank = not (settings.choose or settings.choices or settings.sampling_temperature or structured)
        return answering.Answerer(predict, same, self.now, encoder_for(self.roster, manifest), may_rerank)

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        return list(
            map(answering.as_typed, answering.respond(self.manifest, examples, self.answerer()), examples)
        )

    def score(self, examples: Sequence[Example], answers: Sequence[str]) -> list[Prediction]:
        pipeline = self.pipeline(examples)
        return list(map(answering.as_typed, pipeline.score(pipeline.answers(answers)), examples))

    def select(self, examples: Sequence[Example], k: int) -> list[int]:
        if not (new := unseen(examples, self.manifest.seen)):
            return []
        pool = [examples[index] for index in new]
        trusted = [p.likelihood if p.confidence is None else p.confidence for p in self.predict(pool)]
        views = [selection.near_texts([getattr(own, part) for own in pool]) for part in ("prompt", "context")]
        return [new[index] for index in selection.pick(-np.array(trusted), k, views)]
