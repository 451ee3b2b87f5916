"""Sections as one HTML file that needs nothing else, with each figure and table beside it."""

import base64
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedlens.display.plots.style import Chart
from fedlens.display.table import EstimateCell, Table
from fedlens.storage.files import staged, writing

REPORT, PAGE, _LINKED = "report", "report.html", "cases"


class Lead(NamedTuple):
    """A paragraph that begins in bold."""

    start: str
    text: str

    def __str__(self) -> str:
        return f"{self.start} {self.text}"


class Linked(NamedTuple):
    """A figure of patients. It is kept outside the report's folder, so no copy of that has it."""

    chart: Chart


Item = Table | Chart | Linked | Lead | str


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
    if isinstance(item, Linked):
        (folder.parent / _LINKED).mkdir(exist_ok=True)
        _save(item.chart, folder.parent / _LINKED / name)
        return _figure(item.chart, f"../{_LINKED}/{name}.png")
    if isinstance(item, Chart):
        # As an image, an SVG can run nothing.
        svg = _save(item, folder / "figures" / name).read_bytes()
        return _figure(item, f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}")
    start, text = item if isinstance(item, Lead) else ("", item)
    return {"kind": "text", "start": start, "text": text}


def _save(chart: Chart, stem: Path) -> Path:
    """Write a chart in each format, and return its SVG."""
    with chart.for_print():
        for suffix in ("png", "pdf", "svg"):
            chart.save(path := stem.with_name(f"{stem.name}.{suffix}"))
    return path


def _figure(chart: Chart, source: str) -> dict[str, object]:
    return {
        "kind": "figure",
        "source": source,
        "title": chart.caption,
        "inches": chart.get_figwidth(),
    }


def _cell(value: object) -> tuple[str, str]:
    """Return its text and any interval, which the page keeps from breaking."""
    return value.texts if isinstance(value, EstimateCell) else (str(value), "")
