"""What a command prints: text for a person, or JSON for a program."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from lora_ens.evaluation.table import wide_console
from lora_ens.settings import Settings


@dataclass(frozen=True)
class Output(Settings):
    """How to print the result.

    Args:
        json: As one JSON object.
    """

    json: bool = False

    def show(self, record: Mapping[str, Any], *parts: RenderableType) -> None:
        if not prints():
            return
        if self.json:
            print(json.dumps(record, allow_nan=False))
        else:
            console = wide_console()
            for part in parts:
                console.print(Text(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


def prints() -> bool:
    """Of several processes, only the first prints and writes."""
    return os.environ.get("RANK", "0") == "0"


def harmless(text: str) -> str:
    """With control characters spelt out, so that a model's or a user's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def by_target(figures: dict[str, dict[str, float]]) -> dict[str, Any]:
    """An only target's figures, or several targets' by name."""
    return {"targets": figures} if len(figures) > 1 else dict(*figures.values())


def folder_for(out: str | None, data: str) -> Path:
    """Where a new model goes. Default: adapters/ and the name of its table."""
    return Path(out or Path("adapters", Path(data).name.partition(".")[0].replace(":", "-")))
