"""Sections as one HTML file that needs nothing else, with each figure and table beside it."""

import base64
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedlens.display.plots.style import Chart
from fedlens.display.table import EstimateCell, Table
from fedlens.storage.files import staged, writing

REPORT, PAGE = "report", "report.html"


class Lead(NamedTuple):
    """A paragraph that begins in bold."""

    start: str
    text: str

    def __str__(self) -> str:
        return f"{self.start} {self.text}"


Item = Table | Chart | Lead | str


@dataclass
class Section:
    """A part of the report, which a notebook's cell shows too."""

    title: str
    items: dict[str, Item] = field(default_factory=dict)
    """In order, each under the stem of its files."""
    local: bool = False
    """Whether it shows single images or a label sheet's values, and so stays out of MLflow."""


def write_page(folder: Path, title: str, lead: Sequence[str], sections: Sequence[Section]) -> Path:
    """Write the page. An earlier report in `folder` is replaced whole, so no stale figure stays."""
    environment = Environment(
        loader=PackageLoader("fedlens.display", "."), autoescape=True, undefined=StrictUndefined
    )
    with writing(folder.parent), staged(folder) as scratch:
        for name in ("figures", "tables"):
            (scratch / name).mkdir(parents=True)
        blocks = [
            (section.title, [_block(item, name, scratch) for name, item in section.items.items()])
            for section in sections
        ]
        # An opening of plain words comes before the links.
        opens = all(block["kind"] == "text" for block in blocks[0][1])
        page = environment.get_template("page.html").render(
            title=title, lead=lead, sections=blocks, links_before=1 + opens
        )
        (scratch / PAGE).write_text(page, encoding="utf-8")
        shutil.rmtree(folder, ignore_errors=True)
    return folder / PAGE


def _block(item: Item, name: str, folder: Path) -> dict[str, object]:
    if isinstance(item, Table):
        if len(item.rows):
            item.save(folder / "tables" / name)
        rows = [list(map(_cell, row)) for row in item.cells.to_numpy(object)]
        return {"kind": "table", "table": item, "rows": rows}
    if isinstance(item, Chart):
        with item.for_print(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The figure says so.
            for suffix in ("png", "pdf", "svg"):
                item.save(path := folder / "figures" / f"{name}.{suffix}")
        # As an image, an SVG can run nothing.
        source = f"data:image/svg+xml;base64,{base64.b64encode(path.read_bytes()).decode()}"
        return {
            "kind": "figure",
            "source": source,
            "title": item.caption,
            "inches": item.get_figwidth(),
        }
    start, text = item if isinstance(item, Lead) else ("", item)
    return {"kind": "text", "start": start, "text": text}


def _cell(value: object) -> tuple[str, str]:
    """Return its text and any interval, which the page keeps from breaking."""
    return value.texts if isinstance(value, EstimateCell) else (str(value), "")
