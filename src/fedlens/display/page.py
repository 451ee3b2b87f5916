"""Sections as one HTML file that needs nothing else, with each figure and table beside it."""

import base64
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedlens.display.paper import LATEX, WORD, keep_edited_drafts, write_paper
from fedlens.display.plots.style import Chart
from fedlens.display.sections import Item, Lead, Linked, Section
from fedlens.display.table import EstimateCell, Table
from fedlens.storage.files import remove, writing

REPORT, PAGE, SHAREABLE, _LINKED = "report", "report.html", "shareable.html", "cases"
_LESS = "This copy leaves out all that shows single images or a label sheet's values."
_OF_A_FIGURE = {"PNG": "png", "PDF": "pdf", "SVG": "svg"}
_OF_A_TABLE = {"CSV": "csv", "Markdown": "md", "LaTeX": "tex"}


def write_page(
    folder: Path,
    title: str,
    lead: Sequence[str],
    sections: Sequence[Section],
    paper: Sequence[Section] = (),
) -> Path:
    """Write the page, a copy without its local parts, and any paper from some of its items.

    No figure or table of an earlier report in `folder` stays. What a person put beside them does.
    """
    with writing(folder.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with writing(folder), TemporaryDirectory(prefix=".", dir=folder) as temporary:
        scratch = Path(temporary)
        for name in ("figures", "tables"):
            (scratch / name).mkdir()
        block = partial(_block, folder=scratch, linked=folder.parent / _LINKED)
        blocks = [
            (section, {name: block(item, name) for name, item in section.items.items()})
            for section in sections
        ]
        whole = [(section.title, [*own.values()]) for section, own in blocks]
        (scratch / PAGE).write_text(_rendered(title, lead, whole, True, bool(paper)), "utf-8")
        shareable = [
            (section.title, kept)
            for section, own in blocks
            if (kept := [one for name, one in own.items() if section.is_shareable(name)])
        ]
        (scratch / SHAREABLE).write_text(_rendered(title, [*lead, _LESS], shareable), "utf-8")
        if paper:
            write_paper(scratch, title, paper)
            keep_edited_drafts(folder)
        for new in sorted(scratch.iterdir()):
            remove(folder / new.name)
            new.replace(folder / new.name)
    return folder / PAGE


def _rendered(
    title: str,
    lead: Sequence[str],
    sections: Sequence[tuple[str, list[dict[str, object]]]],
    has_files: bool = False,
    has_paper: bool = False,
) -> str:
    environment = Environment(
        loader=PackageLoader("fedlens.display", "."), autoescape=True, undefined=StrictUndefined
    )
    # An opening of plain words comes before the links.
    opens = all(block["kind"] == "text" for block in sections[0][1])
    return environment.get_template("page.html").render(
        title=title,
        lead=lead,
        sections=sections,
        links_before=1 + opens,
        has_files=has_files,
        shareable={"HTML": SHAREABLE},
        paper={"Word": WORD, "LaTeX": LATEX} if has_paper else {},
    )


def _block(item: Item, name: str, folder: Path, linked: Path) -> dict[str, object]:
    if isinstance(item, Table):
        if len(item.rows):
            item.save(folder / "tables" / name)
        rows = [list(map(_cell, row)) for row in item.cells.to_numpy(object)]
        files = _files(f"tables/{name}", _OF_A_TABLE) if rows else {}
        return {"kind": "table", "table": item, "rows": rows, "files": files}
    if isinstance(item, Linked):
        linked.mkdir(exist_ok=True)
        _save(item.chart, linked / name)
        return _figure(item.chart, f"../{_LINKED}/{name}.png", f"../{_LINKED}/{name}")
    if isinstance(item, Chart):
        # As an image, an SVG can run nothing.
        svg = _save(item, folder / "figures" / name).read_bytes()
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        return _figure(item, source, f"figures/{name}")
    start, text = item if isinstance(item, Lead) else ("", item)
    return {"kind": "text", "start": start, "text": text}


def _save(chart: Chart, stem: Path) -> Path:
    """Write a chart in each format, and return its SVG."""
    with chart.for_print():
        for suffix in _OF_A_FIGURE.values():
            chart.save(path := stem.with_name(f"{stem.name}.{suffix}"))
    return path


def _files(stem: str, kinds: dict[str, str]) -> dict[str, str]:
    return {kind: quote(f"{stem}.{suffix}") for kind, suffix in kinds.items()}


def _figure(chart: Chart, source: str, stem: str) -> dict[str, object]:
    return {
        "kind": "figure",
        "source": source,
        "files": _files(stem, _OF_A_FIGURE),
        "title": chart.caption,
        "inches": chart.get_figwidth(),
    }


def _cell(value: object) -> tuple[str, str]:
    """Return its text and any interval, which the page keeps from breaking."""
    return value.texts if isinstance(value, EstimateCell) else (str(value), "")
