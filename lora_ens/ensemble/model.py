"""`LoraEnsemble`, the public interface to a LoRA ensemble of a language model."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from lora_ens.confidence.abstention import Threshold
from lora_ens.confidence.calibration import CannotCalibrate
from lora_ens.data import digest, model_hub
from lora_ens.data.example import Example, have_verdicts
from lora_ens.data.examples import as_text, read_examples
from lora_ens.data.matching import Match, describe, matcher
from lora_ens.data.seen import unseen
from lora_ens.data.structure import Structure, as_schema
from lora_ens.data.tokenization.template import Template
from lora_ens.engine import distributed
from lora_ens.engine.backbone import Backbone, load_backbone
from lora_ens.engine.distributed import Device
from lora_ens.engine.loading.precision import fastest_precision
from lora_ens.engine.member import Member
from lora_ens.ensemble import answering, calibrating, classes, conditions, fitting, loading, storage
from lora_ens.ensemble.calling import Call
from lora_ens.ensemble.judging import Judge
from lora_ens.ensemble.manifest import Manifest
from lora_ens.ensemble.publishing import push
from lora_ens.ensemble.roster import Roster
from lora_ens.errors import LoraEnsError
from lora_ens.inference.prediction import Prediction
from lora_ens.inference.structured.grammar import Grammar
from lora_ens.inference.voting import rank
from lora_ens.settings import (
    DEFAULT_BACKBONE,
    MAX_MEMBERS,
    AdapterSettings,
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
        match: What counts as the same answer: "exact", "squad", "numeric", "json", "semantic", an F1
            threshold, or a function.
        precision: Of the backbone's weights: "fp32" (the default), "bf16", "w8a8", "int8" or "nf4".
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
        usual = fastest_precision(distributed.device_for(device)) if adapter.preset else "fp32"
        backbone = load_backbone(backbone, precision, usual, None, device)
        self._roster = Roster(
            backbone, [Member.fresh(f"seed-{seed + n}", backbone, adapter) for n in range(members)]
        )
        template = Template.for_tokenizer(backbone.tokenizer, adapter.chat)
        self._manifest = Manifest(
            backbone.name, template=template, adapter=adapter, adaptive=bool(adapter.preset), prune=True
        )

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
        job = partial(push, self._saved(), self._call({}).now, self._roster.members, repo_id, private, token)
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
        found, now = self._manifest.threshold, self._call({}).now
        lapsed = found and {"members", "precision", "match"} & {*conditions.changed(found.conditions, now)}
        return None if lapsed else found

    @property
    def scoring_threshold(self) -> Threshold | None:
        """The same for `score`."""
        judge = self._manifest.judge
        return judge.threshold if judge and judge.holds(self._call({}).now) else None

    @property
    def schema(self) -> dict[str, Any] | None:
        """The JSON Schema that answers are held to, if they are JSON objects."""
        return self._manifest.structure.schema if self._manifest.structure else None

    def prompt_tokens(self, examples: Sequence[Example]) -> int:
        return sum(own.length for own in fitting.encoder_for(self._roster, self._manifest).prompts(examples))

    def follows(self, answer: str, schema: Any) -> bool:
        """Whether an answer, as the members spell it, fits a JSON Schema or a Pydantic class."""
        encoder = fitting.encoder_for(self._roster, self._manifest)
        return Grammar(encoder, Structure(as_schema(schema))).allows(*encoder.answers([answer]))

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
        schema: Any = None,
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
            schema: For answers that are JSON objects: a JSON Schema or a Pydantic class. Default: learned
                from them. False treats them as text.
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
                self._roster, manifest, given, schema, train, validation, members, checkpoint, accelerator
            )
        if self._manifest.structure and self.match == "exact":
            self.match = "json"
        if held_out:
            try:
                self.calibrate([replace(own, correct=None) for own in held_out])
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
        precision, `match` and decoding `settings`. Rows with a verdict in `correct` teach both to
        `score` instead.
        """
        require_number("probability", probability, 0.5, 0.9999)
        if max_error is not None:
            require_number("max_error", max_error, 1e-4, 0.99)
        given, call = read_examples(examples, labelled=True), self._call(settings)
        fresh, answerer, chosen = self._untrained(given, call), call.answerer(), call.settings
        if have_verdicts(given):
            scored = self._call(settings | {"choices": []}).score(fresh, [own.answers[0] for own in fresh])
            scored = answering.with_familiarity(self._manifest, scored, call.now)
            self._manifest = replace(
                self._manifest, judge=Judge.fit(scored, fresh, call.now, (max_error, probability))
            )
        elif max_error is None:
            self._manifest = calibrating.calibrated(self._manifest, fresh, answerer)
        else:
            goal = float(max_error), float(probability), chosen.max_new_tokens
            self._manifest = calibrating.with_threshold(self._manifest, fresh, answerer, given, goal)
        return self

    def untrained(self, examples: Any, **settings: Any) -> list[Example]:
        """Those of these labelled examples that the members were not trained on."""
        return self._untrained(read_examples(examples, labelled=True), self._call(settings))

    def _untrained(self, given: list[Example], call: Call) -> list[Example]:
        classes.warn_of_labels(given, call.settings.choices, self._manifest.classes, matcher(self.match))
        return calibrating.untrained(given, self._manifest)

    def calibrated_on(self, examples: Sequence[Example]) -> int:
        """How many of these `confidence` was learned from."""
        calibration = self._manifest.calibration
        return len(examples) - len(unseen(examples, calibration.seen)) if calibration else 0

    def why_no_confidence(self, **settings: Any) -> str | None:
        """Why `predict` with these settings gives no confidence; None if it gives one."""
        return conditions.why_no_confidence(self._manifest, self._call(settings).now, settings.get("choose"))

    def why_no_abstention(self, **settings: Any) -> str | None:
        """Why `predict` with these settings leaves `abstain` None; None if a threshold applies."""
        return conditions.why_no_threshold(self._manifest, self._call(settings).now)

    def predict(self, prompts: Any, **settings: Any) -> list[Prediction]:
        """Answer a list of strings, or of dicts with prompt and context. `settings`: see `AnswerSettings`."""
        return self._call(settings).predict(read_examples(prompts, labelled=False))

    def ranked(self, drafts: Sequence[Prediction], **settings: Any) -> list[Prediction]:
        """The distinct ones among some of a prediction's `drafts`, with the one that would win first."""
        reranker = conditions.reranker_for(self._manifest, self._call(settings).now)
        return [own.draft for own in rank(drafts, matcher(self.match), None, reranker)]

    def score(self, prompts: Any, answers: Sequence[str], **settings: Any) -> list[Prediction]:
        """Score answers of your own. They get a confidence after `calibrate` on rows with verdicts."""
        given = read_examples(prompts, labelled=False)
        if isinstance(answers, str) or len(answers) != len(given):
            raise LoraEnsError(
                f"answers must be a list with one answer for each of the {len(given)} prompts."
            )
        texts = [as_text(answer, f"Answer {number}") for number, answer in enumerate(answers, 1)]
        if missing := [n for n, answer in enumerate(answers, 1) if answer is None or answer != answer]:
            raise LoraEnsError(f"Answer {missing[0]} is missing. Fill it in or leave its prompt out.")
        call = self._call(settings | {"choices": []})
        scored, judge = call.score(given, texts), self._manifest.judge
        if judge and judge.holds(call.now):
            return list(map(judge, answering.with_familiarity(self._manifest, scored, call.now)))
        return scored

    def select(self, prompts: Any, k: int, **settings: Any) -> list[int]:
        """The indices of up to k prompts most worth labelling: the least trusted, without near-duplicates."""
        require_number("k", k, 1, whole=True)
        return self._call(settings).select(read_examples(prompts, labelled=False), k)

    def check(self, examples: Sequence[Example], first: int = 1, **settings: Any) -> None:
        """Raise what `predict` or, given answers, `score` would. Examples are numbered from `first`."""
        pipeline = self._call(settings).pipeline(examples, first)
        if all(example.answers for example in examples):
            pipeline.answers([example.answers[0] for example in examples])

    def identity(self, **settings: Any) -> str:
        """Two calls of `predict` with the same identity give the same results."""
        return digest(asdict(self._saved()), self.backbone.precision, asdict(self._call(settings).settings))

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

    def _call(self, settings: dict[str, Any]) -> Call:
        return Call(self._roster, self._manifest, self.match, settings)
