"""A captioned table, as plain text, HTML or CSV. Users' text stays text in each."""

import html
import math
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedlens.errors import StorageError
from fedlens.storage.files import staged

_MOST_ROWS = 40


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    rows: pd.DataFrame
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        body = self.rows.to_string(index=False, max_rows=_MOST_ROWS) if len(self.rows) else None
        notes = [textwrap.fill(note, 100, break_long_words=False) for note in self.notes]
        return "\n".join(filter(None, [self.title, body, *notes]))

    def _repr_html_(self) -> str:
        body = (
            self.rows.to_html(index=False, border=0, max_rows=_MOST_ROWS) if len(self.rows) else ""
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        title = f"<p><b>{html.escape(self.title)}</b></p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{body}{notes}</div>'


def with_interval(value: float, low: float, high: float, *, sign: str = "") -> str:
    if math.isnan(value):
        return "undefined"
    return f"{value:{sign}z.2f} ({low:{sign}z.2f} to {high:{sign}z.2f})"


def write_csv(rows: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"'*[=+\-@\t\r]", cell) else cell

    try:
        with staged(path) as scratch:
            rows.map(inert).rename(columns=inert).to_csv(scratch, index=False)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
