"""A captioned table, as plain text, HTML or CSV. Users' text stays text in each."""

import html
import math
import textwrap
from dataclasses import dataclass

import pandas as pd

_MOST_ROWS = 40


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    rows: pd.DataFrame
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        body = self.rows.to_string(index=False, max_rows=_MOST_ROWS) if len(self.rows) else None
        notes = [
            textwrap.fill(
                note, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
            for note in self.notes
        ]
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
