"""`ensemble.json`: all that an ensemble knows beyond its members' weights."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lora_ens.data.structure import Structure
from lora_ens.data.tokenization.template import Template
from lora_ens.ensemble.judging import Judge
from lora_ens.errors import LoraEnsError, first_line
from lora_ens.inference.calibration import AnswerThreshold, Calibration
from lora_ens.inference.embedding import Detector
from lora_ens.inference.extractive.reading import Extraction
from lora_ens.settings import AdapterSettings, Precision, TrainSettings

FORMAT_VERSION = 7
READABLE_VERSIONS = range(1, 8)  # each only adds keys, whose defaults keep an older ensemble's results
MIN_DEFAULT_NEW_TOKENS = 32


@dataclass(frozen=True)
class Manifest:
    backbone: str
    fingerprint: str | None = None  # None for adapters from elsewhere, until their backbone is loaded
    members: dict[str, str] = field(default_factory=dict)  # name -> checksum, in order
    template: Template = field(default_factory=Template)
    adapter: AdapterSettings = field(default_factory=AdapterSettings)
    training: TrainSettings | None = None
    max_new_tokens: int = MIN_DEFAULT_NEW_TOKENS
    match: str | float | dict[str, str] = "exact"
    source: dict[str, Any] | None = None
    calibration: Calibration | None = None
    why_uncalibrated: str | None = "It has not been calibrated."
    threshold: AnswerThreshold | None = None
    precision: Precision = "fp32"
    choices: list[str] | None = None
    run: str | None = None  # identifies the last fit, as its checkpoint does
    seen: str = ""  # hashes of the training examples
    classes: list[str] = field(default_factory=list)  # hashes of their answers, if those are few
    revision: str | None = None  # of the backbone
    extraction: Extraction | None = None  # where answers come from contexts
    detector: Detector | None = None  # of unfamiliar input
    structure: Structure | None = None  # where answers are JSON objects
    judge: Judge | None = None  # of answers from elsewhere
    adaptive: bool = False  # these two are the defaults of `AnswerSettings`
    prune: bool = False

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            saved = json.loads(path.read_bytes())
            if (version := saved.pop("format_version")) in READABLE_VERSIONS:
                nested = {
                    "members": dict(saved["members"]),
                    "template": Template(**saved["template"]),
                    "adapter": AdapterSettings(**saved["adapter"]),
                    "training": saved["training"] and TrainSettings(**saved["training"]),
                    "calibration": saved["calibration"] and Calibration.from_saved(saved["calibration"]),
                    "threshold": saved.get("threshold") and AnswerThreshold(**saved["threshold"]),
                    "extraction": saved.get("extraction") and Extraction(**saved["extraction"]),
                    "detector": saved.get("detector") and Detector.from_saved(saved["detector"]),
                    "structure": saved.get("structure") and Structure(**saved["structure"]),
                    "judge": saved.get("judge") and Judge.from_saved(saved["judge"]),
                }
                return cls(**saved | nested)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise LoraEnsError(f"{path} is damaged ({type(error).__name__}: {first_line(error)}).") from error
        raise LoraEnsError(f"{path} has format version {version!r}, not {FORMAT_VERSION}. Upgrade lora-ens.")
