"""Sections as a draft of a paper: one Word file and one LaTeX file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import docx
from docx.shared import Inches, Mm, Pt

from fedlens.display import latex
from fedlens.display.plots.style import Chart
from fedlens.display.sections import Lead, Section
from fedlens.display.table import Table
from fedlens.errors import short_path
from fedlens.progress import log
from fedlens.storage.files import file_digest

WORD, LATEX = "paper.docx", "paper.tex"
_AS_WRITTEN = ".drafts"
"""The drafts' digests, by which a later report tells that a person has edited one."""
_WIDEST_INCHES = 6.3
_PREAMBLE = r"""% Compile it in this folder, which has its figures. Names in other scripts need
% lualatex, and a font that has their letters.
\documentclass[a4paper]{article}
\usepackage{iftex}
\ifPDFTeX\usepackage[T1]{fontenc}\usepackage{lmodern}\else\usepackage{fontspec}\fi
\usepackage[margin=25mm]{geometry}
\usepackage{booktabs,graphicx}
\sloppy"""


def write_paper(folder: Path, title: str, sections: Sequence[Section]) -> None:
    """Write both files beside `figures/`, which must have each chart under its name already."""
    (folder / LATEX).write_text("\n".join(_latex_lines(title, sections)) + "\n", "utf-8")
    _word_document(folder, title, sections).save(str(folder / WORD))
    digests = (file_digest(folder / name) for name in (WORD, LATEX))
    (folder / _AS_WRITTEN).write_text("\n".join(digests), "utf-8")


def keep_edited_drafts(folder: Path) -> None:
    """Give each draft that a person has changed a name that no new draft takes."""
    record = folder / _AS_WRITTEN
    unchanged = record.read_text("utf-8").split() if record.exists() else []
    for draft in filter(Path.exists, (folder / WORD, folder / LATEX)):
        if (digest := file_digest(draft)) not in unchanged:
            kept = draft.replace(draft.with_stem(f"{draft.stem}-edited-{digest[:8]}"))
            log.warning(f"You have edited {draft.name}, so it is kept as {short_path(kept)}.")


def _latex_lines(title: str, sections: Sequence[Section]) -> Iterator[str]:
    yield from (_PREAMBLE, rf"\title{{{latex.escaped(title)}}}\author{{}}\date{{}}")
    yield r"\begin{document}\maketitle"
    for section in sections:
        yield rf"\section*{{{latex.escaped(section.title)}}}"
        for name, item in section.items.items():
            if isinstance(item, Table):
                yield item.to_latex(latex.WIDE_LINE)
            elif isinstance(item, Chart):
                width = min(item.get_figwidth(), _WIDEST_INCHES)
                size = rf"width={width:.2f}in,height=0.85\textheight,keepaspectratio"
                yield r"\begin{figure}[htbp]\centering"
                yield rf"\includegraphics[{size}]{{figures/{name}.pdf}}"
                yield rf"\caption{{{latex.escaped(item.caption)}.}}\end{{figure}}"
            elif isinstance(item, Lead):
                yield (
                    rf"\paragraph{{{latex.escaped(item.start)}}} {latex.escaped(item.text)}" + "\n"
                )
            else:
                yield latex.escaped(str(item)) + "\n"
        if any(isinstance(item, Table | Chart) for item in section.items.values()):
            yield r"\clearpage"
    yield r"\end{document}"


def _word_document(folder: Path, title: str, sections: Sequence[Section]) -> Any:
    document, counts = docx.Document(), {"Table": 0, "Figure": 0}
    page, about = document.sections[0], document.core_properties
    page.page_width, page.page_height = Mm(210), Mm(297)
    page.left_margin = page.right_margin = Mm(25)
    about.author, about.comments = "", ""  # The library would name itself.
    document.add_heading(_printable(title), 0)

    def caption(kind: str, text: str) -> Any:
        counts[kind] += 1
        return document.add_paragraph(f"{kind} {counts[kind]}. {_printable(text)}.", "Caption")

    for section in sections:
        document.add_heading(section.title, 1)
        for name, item in section.items.items():
            if isinstance(item, Table):
                caption("Table", item.title).paragraph_format.keep_with_next = True
                _add_table(document, item)
            elif isinstance(item, Chart):
                width = Inches(min(item.get_figwidth(), _WIDEST_INCHES))
                document.add_picture(str(folder / "figures" / f"{name}.png"), width)
                document.paragraphs[-1].paragraph_format.keep_with_next = True
                caption("Figure", item.caption)
            else:
                start, text = item if isinstance(item, Lead) else ("", str(item))
                paragraph = document.add_paragraph()
                paragraph.add_run(_printable(f"{start} ".lstrip())).bold = True
                paragraph.add_run(_printable(text))
    return document


def _add_table(document: Any, table: Table) -> None:
    grid = document.add_table(0, len(table.grid[0]), "Table Grid")
    for number, texts in enumerate(table.grid):
        for cell, text in zip(grid.add_row().cells, texts, strict=True):
            run = cell.paragraphs[0].add_run(_printable(text))
            run.font.size, run.bold = Pt(8), not number
    document.add_paragraph().add_run(_printable(" ".join(table.notes_for_print))).font.size = Pt(8)


def _printable(text: str) -> str:
    """Replace the control characters, which Word's XML cannot hold, and write a true minus."""
    text = re.sub(r"(?<![^\s(])-(?=\d)", "\N{MINUS SIGN}", text)  # A line could break at a hyphen.
    return re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", text)
