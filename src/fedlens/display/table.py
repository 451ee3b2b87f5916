"""A captioned table as text, HTML, CSV, Markdown or LaTeX. Users' text stays text in each."""

import html
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedlens.display import latex
from fedlens.storage.csv_files import write_csv

# A sentence that names a setting, a call or a command is for whoever runs fedlens.
_ADVICE = re.compile(
    r"\b(data|model|train|privacy|evaluate|export|policy|audit|run|fedlens)\.[a-z]"
    r"|\bmake [a-z]+ [A-Z]|\bfedlens [a-z]|params"
)


@dataclass(frozen=True)
class EstimateCell:
    """An estimate and its interval, which stay numbers until they are shown."""

    estimate: float
    low: float
    high: float
    _: KW_ONLY
    sign: str = ""
    digits: int = 2

    @property
    def texts(self) -> tuple[str, str]:
        """The text of the estimate, and that of any interval."""
        if math.isnan(self.estimate):
            return "undefined", ""
        form = f"{self.sign}z.{self.digits}f"
        return f"{self.estimate:{form}}", f"{self.low:{form}} to {self.high:{form}}"

    def __str__(self) -> str:
        estimate, interval = self.texts
        return f"{estimate} ({interval})" if interval else estimate


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    cells: pd.DataFrame
    notes: tuple[str, ...] = ()
    most_rows: int | None = 40
    main: str | None = None
    """The column whose numbers are plain `estimate`, `low` and `high`; or else the first."""
    narrow: bool = False
    """Whether it fits a phone as it is. Otherwise, from four columns, each row becomes a list."""

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The cells, as they are shown."""
        return self.cells.map(lambda cell: str(cell) if isinstance(cell, EstimateCell) else cell)

    @cached_property
    def numbers(self) -> pd.DataFrame:
        """The main column's `estimate`, `low` and `high`; of several, `<column>_low` and so on."""
        ends = ("estimate", "low", "high")
        estimates = [
            (name, pd.DataFrame([[getattr(c, end, math.nan) for end in ends] for c in column]))
            for name, column in self.cells.items()
            if any(isinstance(cell, EstimateCell) for cell in column)
        ]
        if not estimates:
            return pd.DataFrame(index=self.cells.index)
        parts = [dict(estimates).get(self.main, estimates[0][1]).set_axis(ends, axis=1)]
        if len(estimates) > 1:
            parts += [
                frame.set_axis([f"{name}_{end}" for end in ends], axis=1)
                for name, frame in estimates
            ]
        return pd.concat(parts, axis=1).set_axis(self.cells.index)

    def to_markdown(self) -> str:
        return markdown(self.title, self.rows, self.notes)

    def to_latex(self, line: int = latex.NARROW_LINE) -> str:
        return latex.table(_one_line(self.title), self.grid, self.notes_for_print, line)

    @property
    def grid(self) -> list[list[str]]:
        """The head and the rows, as plain text."""
        return _cells(self.rows, str)

    @property
    def notes_for_print(self) -> list[str]:
        """The sentences of its notes that a paper's reader can use."""
        each = (
            one for note in self.notes for one in re.split(r"(?<=\.) (?=[A-Z'])", _one_line(note))
        )
        return [sentence for sentence in each if not _ADVICE.search(sentence)]

    def save(self, stem: Path) -> list[Path]:
        """Save it as CSV, Markdown and LaTeX."""
        paths = [stem.with_suffix(suffix) for suffix in (".csv", ".md", ".tex")]
        write_csv(pd.concat([self.rows, self.numbers], axis=1), paths[0])
        paths[1].write_text(self.to_markdown(), encoding="utf-8")
        paths[2].write_text(self.to_latex(), encoding="utf-8")
        return paths

    def __repr__(self) -> str:
        body = self.rows.to_string(index=False, max_rows=self.most_rows) if len(self.rows) else None
        notes = [
            textwrap.fill(
                note, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
            for note in self.notes
        ]
        return "\n".join(filter(None, [self.title, body, *notes]))

    def _repr_html_(self) -> str:
        body = (
            self.rows.to_html(index=False, border=0, max_rows=self.most_rows)
            if len(self.rows)
            else ""
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        title = f"<p><b>{html.escape(self.title)}</b></p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{body}{notes}</div>'


def metric_cell(metrics: Mapping[str, float], key: str, digits: int = 2) -> EstimateCell:
    return EstimateCell(metrics[key], metrics[f"{key}_low"], metrics[f"{key}_high"], digits=digits)


def any_undefined(cells: pd.DataFrame) -> bool:
    values = cells.to_numpy(object).ravel()
    return any(isinstance(cell, EstimateCell) and math.isnan(cell.estimate) for cell in values)


def on_synthetic(synthetic: bool) -> str:
    """Return the end of a title."""
    return ", on synthetic data" if synthetic else ""


def markdown(title: str, rows: pd.DataFrame, notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", text)

    head, *body = (f"| {' | '.join(cells)} |" for cells in _cells(rows, escape))
    grid = "\n".join([head, "|" + "---|" * len(rows.columns), *body])
    texts = [escape(_one_line(text)) for text in (title, *notes)]
    return (
        "\n\n".join([f"**{texts[0]}**", *([grid] if len(rows.columns) else []), *texts[1:]]) + "\n"
    )


def _cells(rows: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    grid = [rows.columns, *rows.to_numpy(object)]
    return [[escape(_one_line(cell)) for cell in line] for line in grid]


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())
