"""The papers' experiments, and comparisons with other tools."""

import json
from pathlib import Path
from typing import Any

from lora_ens import LoraEnsError


def manifest_of(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "ensemble.json").read_bytes())
    except ValueError as error:
        raise LoraEnsError(f"{folder / 'ensemble.json'} is damaged: {error}") from error
