"""A classifier's folder: its members, and `classifier.safetensors` with all else that it learned."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import ModelCardData

from lora_ens.classifier.calibration import Calibration
from lora_ens.classifier.committee import Committee, Scores
from lora_ens.classifier.labels import Labels, Truth
from lora_ens.classifier.lexicon import Lexicon
from lora_ens.classifier.probe import Probe
from lora_ens.classifier.subspaces import Subspaces
from lora_ens.confidence.abstention import Threshold
from lora_ens.confidence.centroids import Centroids
from lora_ens.data import model_hub
from lora_ens.data.records import reading_record, write_record
from lora_ens.data.tokenization.ngrams import Vocabulary
from lora_ens.engine.distributed import Device
from lora_ens.engine.encoding.encoder import shared_encoder
from lora_ens.engine.member_folder import MemberFolder
from lora_ens.errors import LoraEnsError

# 2 adds the lexicon, and a cut-off for each class; 3, the probe, the subspaces and the centroids' axes
VERSIONS = (1, 2, 3)


class HeldOut(NamedTuple):
    """For each training row. It holds no text."""

    marks: np.ndarray
    groups: np.ndarray
    scores: Scores  # under the member that left it out
    truth: Truth | None  # not uploaded


@dataclass(frozen=True)
class Fitted:
    committee: Committee
    labels: Labels
    columns: list[Any]  # of text: their names, or positions
    calibration: Calibration
    held_out: HeldOut
    threshold: Threshold | None = None


def _checksums(path: Path) -> dict[str, str]:
    with reading_record(path, VERSIONS) as record:
        return dict(record["members"])


def _folder(path: Path) -> MemberFolder:
    return MemberFolder(path, model_hub.CLASSIFIER, _checksums)


def save(path: Path, settings: dict[str, Any], fitted: Fitted, backbone: str) -> None:
    committee = fitted.committee
    named = {"base_model_name_or_path": backbone or None}
    members = [replace(own, config=own.config | named) for own in committee.members]
    record = {
        "settings": settings,
        "backbone": backbone,
        "fingerprint": committee.encoder.fingerprint,
        "members": [[own.name, own.checksum] for own in members],
        "first_block": committee.first_block,
        "centroids": committee.centroids,
        "lexicon": committee.lexicon,
        "probe": committee.probe,
        "subspaces": committee.subspaces and asdict(committee.subspaces),
        "labels": asdict(fitted.labels),
        "columns": fitted.columns,
        "calibration": asdict(fitted.calibration),
        "held_out": fitted.held_out,
        "threshold": fitted.threshold and asdict(fitted.threshold),
    }
    _folder(path).save(lambda own: write_record(own, VERSIONS[-1], record), members)


def load(path: Path, backbone: str | None, device: Device) -> tuple[dict[str, Any], Fitted]:
    """The classifier's settings, and what it learned."""
    if not (folder := _folder(path)).manifest.is_file():
        raise LoraEnsError(f"There is no {folder.manifest}. Pass the folder that a classifier was saved in.")
    with reading_record(folder.manifest, VERSIONS) as record:
        if not (name := backbone or record["backbone"]):
            raise LoraEnsError(f"{path} was trained on a local backbone. Pass its folder as backbone=.")
        members = folder.members(dict(record["members"]), with_head=True)
        encoder, (marks, groups, scores, truth) = shared_encoder(name, device=device), record["held_out"]
        encoder.require_same(record["fingerprint"], record["backbone"], path)
        centroids, saved = Centroids(*record["centroids"]), record.get("lexicon")
        lexicon = saved and Lexicon(Vocabulary(*saved[0]), *saved[1:])
        probe = (saved := record.get("probe")) and Probe(*saved)
        subspaces = (saved := record.get("subspaces")) and Subspaces.from_saved(saved)
        return record["settings"] | {"backbone": encoder.name}, Fitted(
            Committee(encoder, members, record["first_block"], centroids, lexicon, probe, subspaces),
            Labels(**record["labels"]),
            record["columns"],
            Calibration.from_saved(record["calibration"]),
            HeldOut(marks, groups, Scores(*scores), truth),
            record["threshold"] and Threshold(**record["threshold"]),
        )


def push(settings: dict[str, Any], fitted: Fitted, repo: str, private: bool, token: str | None) -> str:
    """Without the training rows' labels, or any local path."""
    name = fitted.committee.encoder.name
    backbone, tags = "" if Path(name).is_absolute() else name, ["lora", "ensemble", "uncertainty"]
    data = ModelCardData(
        base_model=backbone or None, library_name="lora-ens", pipeline_tag="text-classification", tags=tags
    )
    given = "" if backbone else ", backbone='its/folder'"
    card = f"""---
{data.to_yaml()}
---

# A text classifier of {len(fitted.committee.members)} LoRA adapters

Made with lora-ens. It tells {len(fitted.labels.classes):,} labels apart, and abstains on unfamiliar text.

```python
from lora_ens import LoraEnsembleClassifier

[p] = LoraEnsembleClassifier.from_pretrained({repo!r}{given}).assess([{["Your text"] * len(fitted.columns)}])
print(p.answer, p.confidence, p.abstain)
```
"""
    with TemporaryDirectory() as folder:
        save(Path(folder), settings, replace(fitted, held_out=fitted.held_out._replace(truth=None)), backbone)
        Path(folder, "README.md").write_text(card, encoding="utf-8")
        return model_hub.upload(Path(folder), repo, private, token)
