"""`LoraEnsembleClassifier`, the public face of the classifier."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from lora_ens.classifier import storage
from lora_ens.classifier.calibration import Calibration, Decisions
from lora_ens.classifier.committee import Scores
from lora_ens.classifier.explaining import influences
from lora_ens.classifier.fitting import Rows, fit_committee
from lora_ens.classifier.labels import Labels, Truth
from lora_ens.classifier.records import Assessment, LabelIssue, assessments
from lora_ens.classifier.storage import Fitted, HeldOut
from lora_ens.classifier.texts import Cells, groups_of, marks_of, read_texts
from lora_ens.confidence import Array, selection
from lora_ens.confidence.abstention import Outcomes, Threshold, lowest_safe_score, out_of_reach
from lora_ens.data import model_hub
from lora_ens.data.row_values import weights_of
from lora_ens.engine.distributed import Device
from lora_ens.engine.encoding.encoder import shared_encoder
from lora_ens.errors import LoraEnsError
from lora_ens.settings import ClassifierSettings, require_number

MIN_GROUPS, MIN_TO_CALIBRATE = 4, 30


class Checked(NamedTuple):
    """Labelled rows. One that was trained on is scored by the member that left it out."""

    scores: Scores
    truth: Truth
    foreign: np.ndarray  # whether it has a label that is none of the classes
    groups: np.ndarray
    trained: np.ndarray

    def right(self, decided: Decisions) -> np.ndarray:
        return (decided.chosen == self.truth).all(axis=1) & ~self.foreign


@dataclass(eq=False, repr=False)
class LoraEnsembleClassifier(ClassifierMixin, BaseEstimator):
    """LoRA adapters with heads on one frozen encoder. Each leaves out a fold, so no rows are set aside.

    Args:
        class_weight: A weight by label, or "balanced".
        random_state: The first member's seed.
        device: Default: a GPU, if there is one.

    `ClassifierSettings` describes the others.
    """

    backbone: str | os.PathLike[str] = ClassifierSettings.backbone
    members: int = ClassifierSettings.members
    rank: int = ClassifierSettings.rank
    first_block: int | None = ClassifierSettings.first_block
    epochs: int | None = ClassifierSettings.epochs
    batch_size: int = ClassifierSettings.batch_size
    learning_rate: float | None = ClassifierSettings.learning_rate
    class_weight: Any = None
    random_state: Any = 0
    device: Device = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`X` is texts, or a DataFrame of text columns. `y` has one label a row, or a list of them."""
        seed = self.random_state
        seed = seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**20)
        given = {own.name: vars(self).get(own.name, seed) for own in fields(ClassifierSettings)}
        settings, (texts, columns), labels = ClassifierSettings(**given), read_texts(X), Labels.learn(y)
        truth = labels.truth(y, len(texts))[0]
        weights = weights_of(
            weights_of(sample_weight, len(texts)) * labels.weights(truth, self.class_weight), len(texts)
        )
        rows = Rows(texts, truth, weights, groups_of(texts))
        if (distinct := len(np.unique(rows.groups[weights > 0]))) < MIN_GROUPS:
            raise LoraEnsError(f"There are {distinct} different texts, and it takes at least {MIN_GROUPS}.")
        committee, scores = fit_committee(
            shared_encoder(self.backbone, device=self.device), rows, labels, settings
        )
        scores, counted = scores._replace(logits=scores.logits.astype(np.float16)), weights > 0
        calibration = Calibration.fit(
            scores.only(counted), truth[counted], weights[counted], rows.groups[counted], labels.several
        )
        self.fitted_ = Fitted(
            committee, labels, columns, calibration, HeldOut(marks_of(texts), rows.groups, scores, truth)
        )
        return self

    @property
    def _fitted(self) -> Fitted:
        check_is_fitted(self)
        return self.fitted_

    @property
    def classes_(self) -> np.ndarray:
        return self._fitted.labels.array

    @property
    def threshold(self) -> Threshold | None:
        """What `calibrate(max_error=...)` found."""
        return self._fitted.threshold

    def _texts(self, X: Any) -> list[Cells]:
        return read_texts(X, self._fitted.columns)[0]

    def predict_proba(self, X: Any) -> Array:
        """[rows, classes], calibrated. With several labels a row, each is judged on its own."""
        return self._fitted.calibration.scaling(self._fitted.committee.scores(self._texts(X)).logits)

    def predict(self, X: Any) -> Any:
        """Labels, in the form that `fit` was given them."""
        return self._fitted.labels.as_given(self._fitted.calibration.chosen(self.predict_proba(X)))

    def predict_set(self, X: Any, level: float = 0.95) -> list[list[Any]]:
        """For each row, labels among which its own lie with probability `level`, the likeliest first."""
        require_number("level", level, 0.001, 0.9999)
        probabilities, classes = self.predict_proba(X), self._fitted.labels.classes
        sizes = self._fitted.calibration.sets(probabilities, level).sum(axis=1)
        ranked = np.argsort(-probabilities, kind="stable")
        return [[classes[place] for place in row[:size]] for row, size in zip(ranked, sizes)]

    def assess(self, X: Any) -> list[Assessment]:
        """Each row's answer, with its confidence and whether to abstain."""
        own = self._fitted
        return [
            record
            for scores, _, by_member, _ in own.committee.readings(self._texts(X))
            for record in assessments(
                own.calibration(scores), by_member, own.calibration, own.labels, own.threshold
            )
        ]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose whole answer is right."""
        chosen = self._fitted.calibration.chosen(self.predict_proba(X))
        truth, foreign = self._fitted.labels.truth(y, len(chosen))
        return float(np.average((chosen == truth).all(axis=1) & ~foreign, weights=sample_weight))

    def explain(self, text: Any) -> list[tuple[str, float]]:
        """Each word of one row, with how far the answer's probability falls without it."""
        return influences(self._fitted.committee, self._fitted.calibration, self._texts([text])[0])

    def checked(self, X: Any = None, y: Any = None) -> Checked:
        """By default, the training rows."""
        held = self._fitted.held_out
        if X is None:
            if held.truth is None:
                raise LoraEnsError("The Hub's copy has no training labels. Pass labelled rows.")
            everyone = np.ones(len(held.marks), bool)
            return Checked(held.scores, held.truth, ~everyone, held.groups, everyone)
        texts, known = self._texts(X), {own: row for row, own in enumerate(held.marks.tolist())}
        truth, foreign = self._fitted.labels.truth(y, len(texts))
        if not texts:
            raise LoraEnsError("There are no rows. At least one, with a text and a label, is needed.")
        places = np.array([known.get(own, -1) for own in marks_of(texts).tolist()])
        scores, new = Scores(*(own.astype(np.float32) for own in held.scores.only(places))), places < 0
        scores.logits[new], scores.distances[new] = self._fitted.committee.scores(
            [texts[row] for row in np.flatnonzero(new)]
        )
        return Checked(scores, truth, foreign, groups_of(texts), ~new)

    def calibrate(
        self, X: Any = None, y: Any = None, *, max_error: float | None = None, probability: float = 0.9
    ) -> Self:
        """Find the threshold for `max_error`, or else learn confidence anew. Default: the training rows."""
        require_number("probability", probability, 0.5, 0.9999)
        if max_error is not None:
            require_number("max_error", max_error, 1e-4, 0.99)
        rows, fitted = self.checked(X, y), self._fitted
        if max_error is None:
            known = ~rows.foreign
            if (count := len(np.unique(rows.groups[known]))) < MIN_TO_CALIBRATE:
                raise LoraEnsError(
                    f"Calibration needs {MIN_TO_CALIBRATE} different rows of known labels, not {count}."
                )
            parts = rows.scores.only(known), rows.truth[known], np.ones(known.sum()), rows.groups[known]
            self.fitted_ = replace(
                fitted, calibration=Calibration.fit(*parts, fitted.labels.several), threshold=None
            )
            return self
        decided = fitted.calibration(rows.scores)
        tested = Outcomes(decided.trust, rows.right(decided).astype(float), rows.groups)
        if (value := lowest_safe_score(tested, max_error, probability)) is None:
            raise out_of_reach(tested, max_error, probability)
        share, count = float(np.mean(tested.scores >= value)), len(np.unique(rows.groups))
        self.fitted_ = replace(
            fitted, threshold=Threshold("confidence", value, max_error, probability, share, count, {})
        )
        return self

    def label_issues(self) -> list[LabelIssue]:
        """The training rows whose label the member that left them out disagrees with, the worst first."""
        rows, labels, calibration = self.checked(), self._fitted.labels, self._fitted.calibration
        decided = calibration(rows.scores)
        likelihoods = calibration.likelihood(decided.probabilities, rows.truth)
        worst = np.argsort(likelihoods, kind="stable")
        worst = worst[~rows.right(decided)[worst]]
        given, suggested = labels.answers(rows.truth[worst]), labels.answers(decided.chosen[worst])
        return list(map(LabelIssue, worst.tolist(), given, suggested, likelihoods[worst].tolist()))

    def select(self, X: Any, k: int) -> list[int]:
        """The positions of the `k` rows most worth labelling: doubtful ones, spread over the texts."""
        require_number("k", k, 1, whole=True)
        texts, fitted = self._texts(X), self._fitted
        new = np.flatnonzero(~np.isin(marks := marks_of(texts), fitted.held_out.marks))
        if not len(new := new[np.unique(marks[new], return_index=True)[1]]):
            return []
        parts = [
            (1 - fitted.calibration(own.scores).confidence, own.vectors)
            for own in fitted.committee.readings([texts[row] for row in new])
        ]
        doubt, vectors = map(np.concatenate, zip(*parts))
        picked = np.unique(selection.representatives(vectors, doubt**2, k))
        return new[picked[np.argsort(-doubt[picked], kind="stable")]].tolist()

    def _settings(self) -> dict[str, Any]:
        """Those that JSON can hold, and that name no path."""
        weights, seed = self.class_weight, self.random_state
        return {
            name: own for name, own in self.get_params().items() if name not in ("backbone", "device")
        } | {
            "class_weight": list(weights.items()) if isinstance(weights, dict) else weights,
            "random_state": seed if isinstance(seed, int | np.integer) else None,
        }

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        storage.save(Path(path), self._settings(), self._fitted, self._fitted.committee.encoder.name)

    def push_to_hub(self, repo: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload it with a model card. Return the repository's address."""
        return storage.push(self._settings(), self._fitted, repo, private, token)

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        backbone: str | None = None,
        revision: str | None = None,
        device: Device = None,
    ) -> Self:
        """From a folder or a Hub id. `backbone` says where that is now, if it has moved."""
        settings, fitted = storage.load(model_hub.local_folder(path, revision), backbone, device)
        if isinstance(weights := settings["class_weight"], list):
            settings["class_weight"] = dict(weights)
        model = cls(**settings, device=device)
        model.fitted_ = fitted
        return model
