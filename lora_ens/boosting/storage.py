"""A boosting model's file."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lora_ens.boosting.catalogue import learner_class, name_of
from lora_ens.boosting.committee import Committee
from lora_ens.boosting.features import Scale
from lora_ens.boosting.inputs import TARGET
from lora_ens.boosting.learner import Normal, State, Targets
from lora_ens.boosting.residuals import Residuals
from lora_ens.boosting.shift.shifts import Shifts
from lora_ens.boosting.stage import Stage
from lora_ens.data import replacing
from lora_ens.data.model_hub import BOOSTING_MODEL
from lora_ens.data.records import reading_record, write_record
from lora_ens.errors import LoraEnsError

FORMAT_VERSION = 4
# 2 adds the scales and the audio learner's sampling rate; 3, several targets, weights, shift and residuals;
# 4, a linear start for the stack's trees, and n-grams for text.
READABLE_VERSIONS = (1, 2, 3, 4)


class Fitted(NamedTuple):
    committees: dict[str, Committee]  # by target
    columns: list[Any]  # the training table's names
    kinds: list[str]
    scales: dict[str, Scale]


def _saved_stage(stage: Stage) -> State:
    learner = stage.learner
    if not (name := name_of(learner)):
        raise LoraEnsError(f"The learner {type(learner).__name__} cannot be saved without pickle.")
    settings = {key: value for key, value in learner.get_params(deep=False).items() if key != "estimator"}
    fitted = {"learner": name, "settings": settings, "state": learner.state()}
    return vars(stage) | fitted | {"shifts": stage.shifts and asdict(stage.shifts)}


def _stage(saved: State) -> Stage:
    name, settings, state = saved["learner"], saved.pop("settings"), saved.pop("state")
    if name == "audio":
        settings = {"sampling_rate": None} | settings  # as version 1 read recordings
    restored: State = {
        "learner": learner_class(name)(**settings).restore(state),
        "held_out": Normal(*saved["held_out"]),
        "shifts": saved.get("shifts") and Shifts.from_saved(saved["shifts"]),
    }
    return Stage(**saved | restored)


def _saved_committee(committee: Committee) -> State:
    own, plain = committee.residuals, ("centre", "scale", "bounds", "caution")
    return {
        "stages": list(map(_saved_stage, committee.stages)),
        "target": committee.targets._asdict() | {name: getattr(committee, name) for name in plain},
        "residuals": own and [own.first, [[n, step, _saved_stage(stage)] for n, step, stage in own.later]],
    }


def _committee(saved: State, rule: Any) -> Committee:
    rest, own = saved["target"], saved.get("residuals")
    y = rest.pop("y")
    targets = Targets(y, rest.pop("weights", np.ones(len(y))), rest.pop("groups"))
    residuals = own and Residuals(own[0], [(n, step, _stage(stage)) for n, step, stage in own[1]])
    return Committee(list(map(_stage, saved["stages"])), rule, targets, **rest, residuals=residuals)


def save(folder: Path, settings: State, fitted: Fitted) -> None:
    seed, rule = settings["random_state"], next(iter(fitted.committees.values())).rule
    record = {
        "settings": {name: settings[name] for name in ("boosting", "groups")}
        | {"fusion": rule, "random_state": seed if isinstance(seed, int | np.integer) else None},
        "columns": fitted.columns,
        "kinds": fitted.kinds,
        "scales": [[name, *scale] for name, scale in fitted.scales.items()],
        "committees": [[name, _saved_committee(own)] for name, own in fitted.committees.items()],
    }
    with replacing(folder / BOOSTING_MODEL) as partial:
        write_record(partial, FORMAT_VERSION, record)


def load(folder: Path) -> tuple[State, Fitted]:
    """The regressor's settings, and what it learned."""
    path = folder / BOOSTING_MODEL
    if not path.is_file():
        raise LoraEnsError(f"There is no {path}. Pass the folder that a boosting model was saved in.")
    with reading_record(path, READABLE_VERSIONS) as record:
        version = record["format_version"]
        saved, columns = record["committees"] if version > 2 else [(TARGET, record)], record["columns"]
        committees = {name: _committee(own, record["settings"]["fusion"]) for name, own in saved}
        stages = committees[saved[0][0]].stages
        settings = record["settings"] | {
            "modalities": {stage.name: [columns[index] for index in stage.columns] for stage in stages},
            "learners": {stage.name: stage.learner for stage in stages},
        }
        scales = {name: Scale(*own) for name, *own in record.get("scales", ())}
        return settings, Fitted(committees, columns, record["kinds"], scales)
