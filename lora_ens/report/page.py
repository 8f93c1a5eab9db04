"""One self-contained HTML page. Everything written into it is escaped."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader

from lora_ens.report.table import Table, cell_parts


class Shaded(NamedTuple):
    prompt: str
    tokens: Sequence[tuple[str, float]]  # each with its probability
    golds: Sequence[str]
    right: bool
    score: float


def write_page(
    path: Path,
    *,
    title: str,
    intro: str,
    figures: Mapping[str, Path],
    tables: Sequence[Table],
    answers: Mapping[str, Sequence[Shaded]],
) -> None:
    environment = Environment(loader=PackageLoader("lora_ens", "report"), autoescape=True)
    environment.filters["parts"] = cell_parts
    template = environment.get_template("page.html")
    images = {name: base64.b64encode(png.read_bytes()).decode() for name, png in figures.items()}
    page = template.render(title=title, intro=intro, images=images, tables=tables, answers=answers)
    path.write_text(page, encoding="utf-8")
