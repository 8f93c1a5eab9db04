"""`LoraEnsemble`, the public face of the language half."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lora_ens.calibration import Calibration, CannotCalibrate
from lora_ens.config import (
    DEFAULT_BACKBONE,
    MAX_MEMBERS,
    AdapterSettings,
    AnswerSettings,
    TrainSettings,
    require_number,
)
from lora_ens.errors import LoraEnsError
from lora_ens.examples import as_text, read_examples, split_validation
from lora_ens.language import storage
from lora_ens.language.answering import Answering
from lora_ens.language.backbone import Backbone
from lora_ens.language.manifest import Manifest
from lora_ens.language.member import Member
from lora_ens.language.roster import Roster
from lora_ens.language.schedule import Schedule
from lora_ens.language.template import Encoder
from lora_ens.language.training import Trainer
from lora_ens.matching import Match, describe, matcher
from lora_ens.prediction import Prediction
from lora_ens.progress import progress

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class LoraEnsemble:
    """LoRA adapters on one frozen backbone, trained together and run together.

    Args:
        backbone: A Hub id, a local folder, or another ensemble's `backbone` to share it.
        members: How many to create, named `seed-<seed>` onward.
        seed: The first member's seed.
        match: What counts as the same answer: "exact", "squad", "numeric", an F1 threshold, or a function.
        **settings: Fields of `AdapterSettings`.
    """

    def __init__(
        self,
        backbone: PathLike | Backbone = DEFAULT_BACKBONE,
        members: int = 10,
        seed: int = 0,
        *,
        match: Match = "exact",
        **settings: Any,
    ) -> None:
        require_number("members", members, 1, MAX_MEMBERS, whole=True)
        require_number("seed", seed, 0, whole=True)
        adapter = AdapterSettings().updated(**settings)
        matcher(match)
        self.match = match
        backbone = _loaded(backbone)
        self._roster = Roster(
            backbone, [Member.fresh(f"seed-{seed + n}", backbone, adapter) for n in range(members)]
        )
        self._manifest = Manifest(backbone.name, adapter=adapter)

    @classmethod
    def from_pretrained(
        cls, path: PathLike, *, backbone: PathLike | Backbone | None = None, match: Match | None = None
    ) -> Self:
        """Load a saved ensemble, or a folder of PEFT LoRA adapter folders.

        `backbone` says where the backbone is now, or shares a loaded one. `match` replaces the saved rule.
        """
        manifest, members = storage.load(Path(path))
        if match is None:
            if isinstance(manifest.match, dict):
                name = manifest.match.get("function")
                raise LoraEnsError(
                    f"{path} was saved with the function {name!r} as match. Pass it as match=."
                )
            match = manifest.match
        matcher(match)
        if backbone is None and not manifest.backbone:
            raise LoraEnsError(f"The adapters in {path} name no backbone. Pass it as backbone=.")
        loaded = _loaded(backbone or manifest.backbone)
        if manifest.fingerprint:
            loaded.require_same(manifest.fingerprint, manifest.backbone, path)
        elif backbone is None:
            for member in members:
                member.require_made_for([manifest.backbone])
        ensemble = cls.__new__(cls)
        ensemble.match, ensemble._roster, ensemble._manifest = match, Roster(loaded, members), manifest
        return ensemble

    def save_pretrained(self, path: PathLike) -> None:
        """Write `ensemble.json` and one PEFT adapter folder a member, replacing an ensemble saved there."""
        manifest = replace(
            self._manifest,
            backbone=self.backbone.name,
            fingerprint=self.backbone.fingerprint,
            members={member.name: member.checksum for member in self._roster.members},
            match=describe(self.match),
        )
        storage.save(Path(path), manifest, self._roster.members)

    def __repr__(self) -> str:
        return f"LoraEnsemble({self.backbone.name!r}, members={self.members})"

    @property
    def backbone(self) -> Backbone:
        return self._roster.backbone

    @property
    def members(self) -> list[str]:
        """The members' names, in the order of `samples` and `token_logprobs`."""
        return list(self._roster.names)

    def require_room(self, path: PathLike) -> None:
        """Raise now what `save_pretrained(path)` would raise after a long `fit`."""
        storage.require_room(Path(path), self._roster.members)

    def add_member(self, path: PathLike, name: str | None = None) -> None:
        """Add the PEFT adapter in `path`, under its folder's name unless another is given."""
        self._roster = self._roster.added(Path(path), name)

    def replace_member(self, name: str, path: PathLike) -> None:
        """Put the PEFT adapter in `path` in the place, and under the name, of a member."""
        self._roster = self._roster.replaced(name, Path(path))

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
        checkpoint: PathLike | None = None,
        source: dict[str, Any] | None = None,
        **settings: Any,
    ) -> Self:
        """Train the members from their present weights, then calibrate.

        Args:
            examples: A path, DataFrame, Dataset or list of dicts with prompt, answer and optional context.
            validation: What to calibrate on: "auto" sets some examples aside; or examples; or None.
            members: Names of the members to train. Default: all.
            checkpoint: A file in which to keep the run's state. The same call resumes from it.
            source: A note of where the examples came from, kept in the manifest.
            **settings: Fields of `TrainSettings`.
        """
        train = TrainSettings().updated(**settings)
        given = read_examples(examples, labelled=True)
        roster, manifest = self._roster, self._manifest
        if manifest.adapter.read_context_once and any(example.context for example in given):
            roster = roster.activated(self._encoder(roster).marker)
        encoder = self._encoder(roster)
        # Everything is encoded before the split, so that an error numbers examples as the user does.
        prompts = encoder.prompts(given)
        answers = encoder.answers([example.answers[0] for example in given], prompts)
        kept, held_out = split_validation(given, validation)
        encoder.prompts(held_out)
        prompts, answers = [prompts[n] for n in kept], [answers[n] for n in kept]

        learners = (roster if members is None else roster.only(members)).members
        schedule = Schedule(prompts, [given[n].context for n in kept], train)
        trainer = Trainer(self.backbone, learners, prompts, answers, train)
        trained = trainer.run(schedule, Path(checkpoint) if checkpoint else None)
        self._roster = roster.updated([m.halved() if manifest.adapter.half else m for m in trained])
        del trainer  # frees the window of contexts before calibration needs memory
        self._manifest = replace(
            manifest,
            training=train,
            source=source or ({"data": str(examples)} if isinstance(examples, str | os.PathLike) else None),
            max_new_tokens=max(manifest.max_new_tokens, max(map(len, answers)) * 5 // 4),
            calibration=None,
            why_uncalibrated="fit had no validation examples, or too few to set some aside.",
        )
        if held_out:
            try:
                self.calibrate(held_out)
            except CannotCalibrate as error:
                self._manifest = replace(self._manifest, why_uncalibrated=str(error))
        if validation is not None and (why := self.why_no_confidence()):
            logger.warning("confidence will be None. %s Pass more labelled examples to calibrate().", why)
        return self

    def calibrate(self, examples: Any, **settings: Any) -> Self:
        """Learn `confidence` from labelled examples that the members were not trained on.

        It then applies to `predict` with the same members, precision, `match` and decoding `settings`.
        """
        given = read_examples(examples, labelled=True)
        conditions = self._conditions(self._answer_settings(settings))
        calibration = Calibration.fit(self.predict(given, **settings), given, matcher(self.match), conditions)
        self._manifest = replace(self._manifest, calibration=calibration, why_uncalibrated=None)
        return self

    def why_no_confidence(self, **settings: Any) -> str | None:
        """Why `predict` with these settings gives no confidence; None if it gives one."""
        calibration = self._manifest.calibration
        if calibration is None:
            return self._manifest.why_uncalibrated
        now = self._conditions(self._answer_settings(settings))
        changed = [name for name, value in now.items() if calibration.conditions.get(name) != value]
        return f"It was calibrated before a change of {' and '.join(changed)}." if changed else None

    def predict(self, prompts: Any, **settings: Any) -> list[Prediction]:
        """Answer a list of strings, or of dicts with prompt and context. `settings`: see `AnswerSettings`."""
        answering = self._answering(settings)
        calibration = None if self.why_no_confidence(**settings) else self._manifest.calibration
        encoded = answering.encoder.prompts(read_examples(prompts, labelled=False))
        predictions = _gather("Answering", len(encoded), answering.predict(encoded, matcher(self.match)))
        return list(map(calibration.apply, predictions)) if calibration else predictions

    def score(self, prompts: Any, answers: Sequence[str], **settings: Any) -> list[Prediction]:
        """Judge answers of your own. No member writes one, so there are no samples and no confidence."""
        given = read_examples(prompts, labelled=False)
        if isinstance(answers, str) or len(answers) != len(given):
            raise LoraEnsError(
                f"answers must be a list with one answer for each of the {len(given)} prompts."
            )
        texts = [as_text(answer, f"Answer {number}") for number, answer in enumerate(answers, 1)]
        if missing := [n for n, answer in enumerate(answers, 1) if answer is None or answer != answer]:
            raise LoraEnsError(f"Answer {missing[0]} is missing. Fill it in or leave its prompt out.")
        answering = self._answering(settings)
        encoded = answering.encoder.prompts(given)
        tokens = answering.encoder.answers(texts, encoded)
        return _gather("Scoring", len(encoded), answering.score(encoded, tokens))

    def _encoder(self, roster: Roster) -> Encoder:
        return Encoder(
            self.backbone.tokenizer, self.backbone.positions, self._manifest.template, roster.invocation
        )

    def _answer_settings(self, settings: dict[str, Any]) -> AnswerSettings:
        chosen = AnswerSettings().updated(**settings)
        return replace(chosen, max_new_tokens=chosen.max_new_tokens or self._manifest.max_new_tokens)

    def _answering(self, settings: dict[str, Any]) -> Answering:
        roster = self._roster
        return Answering(self.backbone, roster.stack, self._encoder(roster), self._answer_settings(settings))

    def _conditions(self, settings: AnswerSettings) -> dict[str, Any]:
        return {
            "members": self._roster.checksum,
            "precision": self.backbone.precision,
            "match": describe(self.match),
            "estimator": settings.estimator,
            "temperature": settings.sampling_temperature,
            "choose": settings.choose,
        }


def _loaded(backbone: PathLike | Backbone) -> Backbone:
    return backbone if isinstance(backbone, Backbone) else Backbone(backbone)


def _gather(label: str, total: int, batches: Iterator[dict[int, Prediction]]) -> list[Prediction]:
    done: dict[int, Prediction] = {}
    with progress(label, total) as advance:
        for batch in batches:
            done |= batch
            advance(len(batch))
    return [done[index] for index in range(total)]
