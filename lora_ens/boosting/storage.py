"""A boosting model's file: safetensors, with one tensor of JSON that says what the others are."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lora_ens.boosting.catalogue import learner_class, name_of
from lora_ens.boosting.committee import Committee
from lora_ens.boosting.features import Scale
from lora_ens.boosting.learner import Normal, State
from lora_ens.boosting.stage import Stage
from lora_ens.data import replacing
from lora_ens.data.model_hub import BOOSTING_MODEL
from lora_ens.errors import LoraEnsError, first_line

FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)  # 2 adds the scales, and the audio learner's sampling rate
_INDEX, _ARRAY = "index.json", "$array"


def _saved_stage(stage: Stage) -> State:
    learner = stage.learner
    if not (name := name_of(learner)):
        raise LoraEnsError(f"The learner {type(learner).__name__} cannot be saved without pickle.")
    settings = {key: value for key, value in learner.get_params(deep=False).items() if key != "estimator"}
    fitted = {"learner": name, "settings": settings, "state": learner.state()}
    return vars(stage) | fitted


def _stage(
    name: str, columns: list[int], learner: str, settings: State, state: State, **arrays: Any
) -> Stage:
    if learner == "audio":
        settings = {"sampling_rate": None} | settings  # as version 1 read recordings
    restored = learner_class(learner)(**settings).restore(state)
    return Stage(name, columns, restored, arrays["spread"], Normal(*arrays["held_out"]))


def save(
    folder: Path,
    settings: State,
    committee: Committee,
    columns: list[Any],
    kinds: list[str],
    scales: dict[str, Scale],
) -> None:
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Path):
            return str(value)
        if not isinstance(value, np.ndarray):
            raise LoraEnsError(f"A setting holds a {type(value).__name__}, which cannot be saved.")
        arrays[str(len(arrays))] = np.asarray(value, order="C")
        return {_ARRAY: str(len(arrays) - 1)}

    seed = settings["random_state"]
    record = {
        "format_version": FORMAT_VERSION,
        "settings": {name: settings[name] for name in ("boosting", "groups")}
        | {"fusion": committee.rule, "random_state": seed if isinstance(seed, int | np.integer) else None},
        "columns": columns,
        "kinds": kinds,
        "scales": [[name, *scale] for name, scale in scales.items()],
        "stages": [_saved_stage(stage) for stage in committee.stages],
        "target": {name: getattr(committee, name) for name in ("y", "groups", "centre", "scale")},
    }
    index = np.frombuffer(json.dumps(record, default=set_aside).encode(), np.uint8)
    with replacing(folder / BOOSTING_MODEL) as partial:
        save_file(arrays | {_INDEX: index}, partial)


def load(folder: Path) -> tuple[State, Committee, list[Any], list[str], dict[str, Scale]]:
    """The regressor's settings, its committee, and the training table's column names, kinds and scales."""
    path = folder / BOOSTING_MODEL
    if not path.is_file():
        raise LoraEnsError(f"There is no {path}. Pass the folder that a boosting model was saved in.")
    try:
        arrays = load_file(path)
        record = json.loads(
            arrays[_INDEX].tobytes(), object_hook=lambda d: arrays[d[_ARRAY]] if _ARRAY in d else d
        )
        if (version := record["format_version"]) not in READABLE_VERSIONS:
            raise LoraEnsError(
                f"{path} has format version {version!r}, not {FORMAT_VERSION}. Upgrade lora-ens."
            )
        stages, columns = [_stage(**saved) for saved in record["stages"]], record["columns"]
        settings = record["settings"] | {
            "modalities": {stage.name: [columns[index] for index in stage.columns] for stage in stages},
            "learners": {stage.name: stage.learner for stage in stages},
        }
        committee = Committee(stages, settings["fusion"], **record["target"])
        scales = {name: Scale(*own) for name, *own in record.get("scales", ())}
        return settings, committee, columns, record["kinds"], scales
    except LoraEnsError:
        raise
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise LoraEnsError(f"{path} is damaged ({type(error).__name__}: {first_line(error)}).") from error
