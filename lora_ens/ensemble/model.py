"""`LoraEnsemble`, the public interface to a LoRA ensemble of a language model."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from lora_ens.confidence import selection
from lora_ens.confidence.abstention import Threshold
from lora_ens.confidence.calibration import Calibrator, CannotCalibrate
from lora_ens.data import digest, model_hub
from lora_ens.data.examples import Example, as_text, read_examples
from lora_ens.data.matching import Match, describe, matcher
from lora_ens.data.seen import unseen
from lora_ens.data.tokenization.template import Template
from lora_ens.engine import distributed
from lora_ens.engine.backbone import Backbone, load_backbone
from lora_ens.engine.distributed import Device
from lora_ens.engine.member import Member
from lora_ens.ensemble import answering, calibrating, classes, conditions, fitting, loading, storage
from lora_ens.ensemble.manifest import Manifest
from lora_ens.ensemble.publishing import push
from lora_ens.ensemble.roster import Roster
from lora_ens.errors import LoraEnsError
from lora_ens.inference.pipeline import Pipeline
from lora_ens.inference.prediction import Prediction
from lora_ens.inference.runner import Runner
from lora_ens.inference.voting import rank
from lora_ens.settings import (
    DEFAULT_BACKBONE,
    MAX_MEMBERS,
    AdapterSettings,
    AnswerSettings,
    Precision,
    TrainSettings,
    require_number,
)

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class LoraEnsemble:
    """LoRA adapters on one frozen backbone, trained together and run together.

    Args:
        backbone: A Hub id, a local folder, or another ensemble's `backbone` to share it.
        members: How many to create, named `seed-<seed>` onward.
        seed: The first member's seed.
        match: What counts as the same answer: "exact", "squad", "numeric", an F1 threshold, or a function.
        precision: Of the backbone's weights: "fp32" (the default), "bf16", "int8" or "nf4".
        device: Such as "cpu" or "cuda:1". Default: Accelerate's.
        **settings: Fields of `AdapterSettings`.
    """

    def __init__(
        self,
        backbone: PathLike | Backbone = DEFAULT_BACKBONE,
        members: int = 10,
        seed: int = 0,
        *,
        match: Match = "exact",
        precision: Precision | None = None,
        device: Device = None,
        **settings: Any,
    ) -> None:
        require_number("members", members, 1, MAX_MEMBERS, whole=True)
        require_number("seed", seed, 0, whole=True)
        adapter = AdapterSettings().updated(**settings)
        matcher(match)
        self.match = match
        backbone = load_backbone(backbone, precision, adapter.default_precision, None, device)
        self._roster = Roster(
            backbone, [Member.fresh(f"seed-{seed + n}", backbone, adapter) for n in range(members)]
        )
        template = Template.for_tokenizer(backbone.tokenizer, adapter.chat)
        self._manifest = Manifest(backbone.name, template=template, adapter=adapter)

    @classmethod
    def from_pretrained(
        cls,
        path: PathLike,
        *,
        backbone: PathLike | Backbone | None = None,
        match: Match | None = None,
        precision: Precision | None = None,
        revision: str | None = None,
        device: Device = None,
    ) -> Self:
        """Load a saved ensemble, or a folder of PEFT LoRA adapter folders, from disk or from the Hub.

        `backbone` says where the backbone is now, or shares a loaded one. `match` and `precision` replace
        the saved ones. `revision` is that of a Hub repository.
        """
        manifest, members = storage.load(folder := model_hub.local_folder(path, revision))
        if match is None:
            if isinstance(manifest.match, dict):
                rule = manifest.match.get("function")
                raise LoraEnsError(
                    f"{path} was saved with the function {rule!r} as match. Pass it as match=."
                )
            match = manifest.match
        matcher(match)
        if not (name := backbone or manifest.backbone):
            raise LoraEnsError(f"The adapters in {folder} name no backbone. Pass it as backbone=.")
        loaded = load_backbone(name, precision, manifest.precision, manifest.revision, device)
        ensemble = cls.__new__(cls)
        ensemble._roster = loading.roster_for(folder, manifest, members, loaded, renamed=bool(backbone))
        ensemble.match, ensemble._manifest = match, manifest
        return ensemble

    def save_pretrained(self, path: PathLike) -> None:
        """Write `ensemble.json` and one PEFT adapter folder a member, replacing an ensemble saved there."""
        distributed.on_main(lambda: storage.save(Path(path), self._saved(), self._roster.members))

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the ensemble with a model card, and without any local path. Return its address."""
        job = partial(
            push, self._saved(), self._conditions({}), self._roster.members, repo_id, private, token
        )
        return distributed.on_main(job)

    def __repr__(self) -> str:
        return f"LoraEnsemble({self.backbone.name!r}, members={self.members})"

    @property
    def backbone(self) -> Backbone:
        return self._roster.backbone

    @property
    def members(self) -> list[str]:
        """The members' names, in the order of `samples` and `token_logprobs`."""
        return list(self._roster.names)

    @property
    def threshold(self) -> Threshold | None:
        """What `calibrate` found for its `max_error`, unless members, precision or `match` have changed."""
        found, now = self._manifest.threshold, self._conditions({})
        lapsed = found and {"members", "precision", "match"} & {*conditions.changed(found.conditions, now)}
        return None if lapsed else found

    def require_room(self, path: PathLike) -> None:
        """Raise now what `save_pretrained(path)` would raise after a long `fit`."""
        distributed.on_main(lambda: storage.folder_at(Path(path)).require_room(self._roster.members))

    def add_member(self, path: PathLike, name: str | None = None) -> None:
        """Add the PEFT adapter in `path`, under its folder's name unless another is given."""
        name = name or Path(path).resolve().name
        member, seen = loading.newcomer(Path(path), name, self._roster, self._manifest)
        self._roster, self._manifest = self._roster.added(member), replace(self._manifest, seen=seen)

    def replace_member(self, name: str, path: PathLike) -> None:
        """Put the PEFT adapter in `path` in the place, and under the name, of a member."""
        member, seen = loading.newcomer(Path(path), name, self._roster, self._manifest)
        self._roster, self._manifest = self._roster.updated([member]), replace(self._manifest, seen=seen)

    def remove_member(self, name: str) -> None:
        self._roster = self._roster.without(name)

    def with_members(self, names: Sequence[str]) -> Self:
        """These members on the same backbone. Later changes to either ensemble leave the other alone."""
        view = copy.copy(self)
        view._roster = self._roster.only(names)
        return view

    def fit(
        self,
        examples: Any,
        *,
        validation: Any = "auto",
        members: Sequence[str] | None = None,
        choices: Sequence[str] | None = None,
        checkpoint: PathLike | None = None,
        source: dict[str, Any] | None = None,
        log_with: Any = None,
        **settings: Any,
    ) -> Self:
        """Train the members from their present weights, then calibrate.

        Args:
            examples: A path, DataFrame, Dataset or list of dicts with prompt, answer and optional context.
            validation: What to calibrate on: "auto" or a share sets examples aside; or examples; or None.
            members: Names of the members to train. Default: all.
            choices: The only answers allowed from now on, for classification. "auto" adds those
                of the examples to any that the ensemble has.
            checkpoint: A file in which to keep the run's state. The same call resumes from it.
            source: A note of where the examples came from, kept in the manifest.
            log_with: Accelerate's trackers, by name or as objects. Their files go to ./runs.
            **settings: Fields of `TrainSettings`.
        """
        train = TrainSettings().updated(**settings)
        given = read_examples(examples, labelled=True)
        if labels := classes.choices_for(given, choices, self._manifest.choices, matcher(self.match)):
            given = classes.as_choices(given, labels, matcher(self.match))
        source = source or ({"data": str(examples)} if isinstance(examples, str | os.PathLike) else None)
        manifest = replace(self._manifest, choices=labels, source=source)
        with distributed.tracked(log_with, asdict(train)) as accelerator:
            self._roster, self._manifest, held_out = fitting.train(
                self._roster, manifest, given, train, validation, members, checkpoint, accelerator
            )
        if held_out:
            try:
                self.calibrate(held_out)
            except CannotCalibrate as error:
                self._manifest = replace(self._manifest, why_uncalibrated=str(error))
        if validation is not None and (why := self.why_no_confidence()):
            logger.warning("confidence will be None. %s Calibrate on more labelled examples.", why)
        return self

    def calibrate(
        self, examples: Any, *, max_error: float | None = None, probability: float = 0.9, **settings: Any
    ) -> Self:
        """Learn `confidence` from labelled examples. Those that the members were trained on are left out.

        With `max_error`, find instead the threshold above which, with this `probability`, answers are wrong
        at most that often; predictions then carry `abstain`. Both apply to `predict` with the same members,
        precision, `match` and decoding `settings`.
        """
        require_number("probability", probability, 0.5, 0.9999)
        if max_error is not None:
            require_number("max_error", max_error, 1e-4, 0.99)
        given, chosen = read_examples(examples, labelled=True), self._answer_settings(settings)
        fresh, answerer = self.untrained(given, **settings), self._answerer(settings)
        if max_error is None:
            self._manifest = calibrating.calibrated(self._manifest, fresh, answerer)
        else:
            goal = float(max_error), float(probability), chosen.max_new_tokens
            self._manifest = calibrating.with_threshold(self._manifest, fresh, answerer, given, goal)
        return self

    def untrained(self, examples: Any, **settings: Any) -> list[Example]:
        """Those of these labelled examples that the members were not trained on."""
        given, choices = read_examples(examples, labelled=True), self._answer_settings(settings).choices
        classes.warn_of_labels(given, choices, self._manifest.classes, matcher(self.match))
        return calibrating.untrained(given, self._manifest)

    def calibrated_on(self, examples: Sequence[Example]) -> int:
        """How many of these `confidence` was learned from."""
        calibration = self._manifest.calibration
        return len(examples) - len(unseen(examples, calibration.seen)) if calibration else 0

    def why_no_confidence(self, **settings: Any) -> str | None:
        """Why `predict` with these settings gives no confidence; None if it gives one."""
        return conditions.why_no_confidence(
            self._manifest, self._conditions(settings), settings.get("choose")
        )

    def why_no_abstention(self, **settings: Any) -> str | None:
        """Why `predict` with these settings leaves `abstain` None; None if a threshold applies."""
        return conditions.why_no_threshold(self._manifest, self._conditions(settings))

    def predict(self, prompts: Any, **settings: Any) -> list[Prediction]:
        """Answer a list of strings, or of dicts with prompt and context. `settings`: see `AnswerSettings`."""
        examples = read_examples(prompts, labelled=False)
        predictions = answering.respond(self._manifest, examples, self._answerer(settings))
        return list(map(answering.as_typed, predictions, examples))

    def ranked(self, drafts: Sequence[Prediction], **settings: Any) -> list[Prediction]:
        """The distinct ones among some of a prediction's `drafts`, with the one that would win first."""
        reranker = conditions.reranker_for(self._manifest, self._conditions(settings))
        return [own.draft for own in rank(drafts, matcher(self.match), None, reranker)]

    def score(self, prompts: Any, answers: Sequence[str], **settings: Any) -> list[Prediction]:
        """Score answers of your own. No member writes one, so there are no samples and no confidence."""
        given = read_examples(prompts, labelled=False)
        if isinstance(answers, str) or len(answers) != len(given):
            raise LoraEnsError(
                f"answers must be a list with one answer for each of the {len(given)} prompts."
            )
        texts = [as_text(answer, f"Answer {number}") for number, answer in enumerate(answers, 1)]
        if missing := [n for n, answer in enumerate(answers, 1) if answer is None or answer != answer]:
            raise LoraEnsError(f"Answer {missing[0]} is missing. Fill it in or leave its prompt out.")
        pipeline = self._pipeline(given, settings | {"choices": []})
        return list(map(answering.as_typed, pipeline.score(pipeline.answers(texts)), given))

    def select(self, prompts: Any, k: int, **settings: Any) -> list[int]:
        """The indices of up to k prompts most worth labelling: the least trusted, without near-duplicates."""
        require_number("k", k, 1, whole=True)
        given = read_examples(prompts, labelled=False)
        if not (new := unseen(given, self._manifest.seen)):
            return []
        pool = [given[index] for index in new]
        trusted = [
            p.likelihood if p.confidence is None else p.confidence for p in self.predict(pool, **settings)
        ]
        views = [
            selection.near_texts([getattr(example, part) for example in pool])
            for part in ("prompt", "context")
        ]
        return [new[index] for index in selection.pick(-np.array(trusted), k, views)]

    def check(self, examples: Sequence[Example], first: int = 1, **settings: Any) -> None:
        """Raise what `predict` or, given answers, `score` would. Examples are numbered from `first`."""
        pipeline = self._pipeline(examples, settings, first)
        if all(example.answers for example in examples):
            pipeline.answers([example.answers[0] for example in examples])

    def identity(self, **settings: Any) -> str:
        """Two calls of `predict` with the same identity give the same results."""
        return digest(asdict(self._saved()), self.backbone.precision, asdict(self._answer_settings(settings)))

    def _saved(self) -> Manifest:
        return replace(
            self._manifest,
            backbone=self.backbone.name,
            fingerprint=self.backbone.fingerprint,
            revision=self.backbone.revision,
            precision=self.backbone.weights,
            members={member.name: member.checksum for member in self._roster.members},
            match=describe(self.match),
        )

    def _answer_settings(self, settings: dict[str, Any]) -> AnswerSettings:
        chosen, manifest = AnswerSettings().updated(**settings), self._manifest
        choices = manifest.choices if chosen.choices is None else chosen.choices or None
        return replace(
            chosen, max_new_tokens=chosen.max_new_tokens or manifest.max_new_tokens, choices=choices
        )

    def _answerer(self, given: dict[str, Any]) -> answering.Answerer:
        settings, manifest, same = self._answer_settings(given), self._manifest, matcher(self.match)

        def predict(examples: Sequence[Example], reranker: Calibrator | None) -> list[Prediction]:
            pipeline = self._pipeline(examples, given)
            if choices := settings.choices:
                return pipeline.choose(choices, classes.are_trained(choices, manifest.classes))
            return pipeline.generate(same, reranker, manifest.extraction)

        may_rerank = not (settings.choose or settings.choices or settings.sampling_temperature)
        encoder = fitting.encoder_for(self._roster, manifest)
        return answering.Answerer(predict, same, self._conditions(given), encoder, may_rerank)

    def _pipeline(self, examples: Sequence[Example], given: dict[str, Any], first: int = 1) -> Pipeline:
        roster, settings = self._roster, self._answer_settings(given)
        members = len(roster.members) if settings.estimator == "ensemble" else 1
        runner = Runner(roster.backbone, roster.stack, members, settings.batch_tokens)
        encoder = fitting.encoder_for(roster, self._manifest)
        return Pipeline(runner, encoder, settings, examples, first, self._manifest.detector)

    def _conditions(self, given: dict[str, Any]) -> conditions.Conditions:
        settings, members = self._answer_settings(given), self._roster.checksum
        return conditions.conditions(self._manifest, members, self.backbone.precision, self.match, settings)
