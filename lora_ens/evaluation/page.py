"""One self-contained HTML page. Everything written into it is escaped."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from lora_ens.data import replacing
from lora_ens.evaluation.folder import PAGE, page_files, require_room
from lora_ens.evaluation.table import Table, cell_parts


class Shaded(NamedTuple):
    prompt: str
    tokens: Sequence[tuple[str, float]]  # each with its probability
    golds: Sequence[str]
    right: bool
    score: float


def write_page(
    folder: Path,
    *,
    title: str,
    intro: str,
    figures: Mapping[str, Figure],
    tables: Sequence[Table],
    answers: Mapping[str, Sequence[Shaded]] | None = None,
) -> Path:
    """Write `report.html`, and each figure beside it. Return the page's path."""
    require_room(folder, page_files(figures))
    pngs = {name: io.BytesIO() for name in figures}
    for name, figure in figures.items():
        figure.savefig(pngs[name], format="png", dpi=110)
    images = {name: base64.b64encode(png.getvalue()).decode() for name, png in pngs.items()}
    environment = Environment(loader=PackageLoader("lora_ens", "evaluation"), autoescape=True)
    environment.filters["parts"] = cell_parts
    template = environment.get_template("page.html")
    page = template.render(title=title, intro=intro, images=images, tables=tables, answers=answers or {})
    with replacing(folder / PAGE) as partial:  # first, as it is what shows the figures to be ours
        partial.write_text(page, encoding="utf-8")
    for name, png in pngs.items():
        with replacing(folder / f"{name}.png") as partial:
            partial.write_bytes(png.getvalue())
    return folder / PAGE
