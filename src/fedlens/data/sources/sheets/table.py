"""Finding the table in a sheet: its header, under any title rows, and its records."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from fedlens.data.names import folded, tidy, word
from fedlens.data.sources.sheets.cells import Row, read_book, require_cells
from fedlens.errors import DataError, listed, suggest

_MOST_TITLE_ROWS = 50
_TOTAL = re.compile(r"(grand )?totals?\b|sum\b|count\b|n ?=")

Matching = Callable[[Collection[str]], set[str]]
"""Those of a column's values that name an image."""


@dataclass(frozen=True)
class Record:
    where: str
    """The file and row, for messages."""
    cells: dict[str, str]

    @property
    def is_total(self) -> bool:
        return bool(_TOTAL.match(folded(next(filter(None, self.cells.values()), ""))))


@dataclass(frozen=True)
class SheetTable:
    path: Path
    columns: list[str]
    records: list[Record]
    tab: str = ""
    encoding: str | None = None
    unfolded: tuple[str, ...] = ()
    """Where a row was about several images, the columns that each had one of."""

    def column(self, name: str) -> str:
        """Return the column's own spelling."""
        matches = [column for column in self.columns if word(column) == word(name)]
        if not matches:
            raise DataError(f"{self.path} has no column '{name}'. {suggest(name, self.columns)}")
        if f"{name} #" in matches:
            raise DataError(f"{self.path} has several columns called '{name}'. Rename all but one.")
        if len(matches) > 1 and name not in matches:
            raise DataError(
                f"{self.path} has the columns {listed(matches)}, which are all called '{name}'. "
                "Spell it as the one that you mean is spelt."
            )
        return name if name in matches else matches[0]

    @cached_property
    def body(self) -> list[Record]:
        """The rows, without totals and footnotes."""
        return [
            record
            for record in self.records
            if sum(map(bool, record.cells.values())) > 1 and not record.is_total
        ]

    @cached_property
    def values(self) -> dict[str, Counter[str]]:
        """How often each column holds each value, blanks aside."""
        columns = zip(*(record.cells.values() for record in self.body), strict=True)
        counted = zip_longest(self.columns, columns, fillvalue=())
        return {str(name): Counter(filter(None, cells)) for name, cells in counted}


def read_table(
    path: Path,
    is_header: Callable[[set[str]], bool],
    remedy: str,
    tab: str | None = None,
    encoding: str | None = None,
    matching: Matching | None = None,
) -> SheetTable:
    """Return the table under the first row whose cells, as `names.word`s, satisfy `is_header`.

    If no row does, it is the table in which a column has values that are `matching`.
    """
    tabs, encoding = read_book(path, encoding)
    if tab is not None:
        if tab not in tabs:
            raise DataError(f"{path} has no worksheet '{tab}'. {suggest(tab, tabs)}")
        tabs = {tab: tabs[tab]}
    header_rows = {name: at for name, rows in tabs.items() if (at := _by_names(rows, is_header))}
    if matching and not header_rows:
        header_rows = {
            name: at for name, rows in tabs.items() if (at := _by_values(rows, matching))
        }
    if len(header_rows) > 1:
        raise DataError(
            f"{path} has labels in several worksheets: {listed(list(header_rows))}. Name one with "
            "sheet.tab, or copy them into one."
        )
    if not header_rows:
        top = [[c for c in row.cells if c] for rows in tabs.values() for row in rows[:10]]
        seen = f"Its top row has: {listed(max(top, key=len), 20)}." if top else "It is empty."
        raise DataError(f"The columns that fedlens needs are not in {path}. {seen} {remedy}")
    name, (header, *rows) = header_rows.popitem()
    require_cells(path, len(header.cells) * len(rows))
    if not name:
        _refuse_overlong_rows(path, header, rows)
    return SheetTable(path, *_records(path, header, rows), name, encoding)


def _by_names(rows: list[Row], is_header: Callable[[set[str]], bool]) -> list[Row]:
    """Return the header and the rows under it, or nothing."""
    top = enumerate(rows[:_MOST_TITLE_ROWS])
    return next((rows[at:] for at, row in top if is_header(set(map(word, row.cells)))), [])


def _by_values(rows: list[Row], matching: Matching) -> list[Row]:
    """Find the header: the last row, above those that name images, which is unlike them."""
    columns: dict[int, set[str]] = {}
    for row in rows:
        for position, cell in enumerate(row.cells):
            columns.setdefault(position, set()).add(cell)
    matches = {position: matching(values) for position, values in columns.items()}
    key = max(matches, key=lambda position: len(matches[position]), default=0)
    named = [at for at, row in enumerate(rows) if matches[key] & set(row.cells[key : key + 1])]
    if not named:
        return []
    usual = {pair for at in named[:1000] for pair in enumerate(map(_form, rows[at].cells))}

    def is_unlike(row: Row) -> bool:
        alike = [(at, _form(cell)) in usual for at, cell in enumerate(row.cells) if cell]
        key_form = _form("".join(row.cells[key : key + 1]))
        is_word = bool(key_form) and "0" not in key_form and (key, key_form) not in usual
        return len(alike) > 1 and (is_word or sum(alike) < len(alike) / 2)

    above = range(min(named[0], _MOST_TITLE_ROWS))
    if unlike := [at for at in above if is_unlike(rows[at])]:
        # A title has fewer different cells than a header, and so has a row of units.
        return rows[max(unlike, key=lambda at: (len(set(rows[at].cells) - {""}), at)) :]
    width = len(rows[named[0]].cells)
    first = next(at for at, row in enumerate(rows) if at == named[0] or all(row.cells[:2]))
    return [Row(0, [f"column {number + 1}" for number in range(width)]), *rows[first:]]


def _form(cell: str) -> str:
    return re.sub(r"\d+", "0", folded(cell))


def read_columns(path: Path, required: Sequence[str]) -> SheetTable:
    """Return a table of known shape, with the required columns under exactly the given names."""
    words = {word(name) for name in required}
    table = read_table(path, words.__le__, f"It needs the columns {listed(required)}.")
    renamed = {table.column(name): name for name in required}
    records = [
        Record(record.where, {renamed.get(key, key): cell for key, cell in record.cells.items()})
        for record in table.records
    ]
    return SheetTable(path, [renamed.get(name, name) for name in table.columns], records)


def _refuse_overlong_rows(path: Path, header: Row, rows: Sequence[Row]) -> None:
    """Refuse rows with more cells than the header.

    In a text file, a stray separator shifts every later cell into the wrong column.
    """
    if overlong := [row.number for row in rows if any(row.cells[len(header.cells) :])]:
        raise DataError(
            f"{path} has more cells than its header in row(s) {listed(overlong)}. Put quotes "
            "around text that holds the separator."
        )


def _records(path: Path, header: Row, rows: Sequence[Row]) -> tuple[list[str], list[Record]]:
    positions: dict[str, int] = {}
    seen: Counter[str] = Counter()
    for position, cell in enumerate(header.cells):
        if name := tidy(cell):
            seen[name] += 1
            positions[{1: name, 2: f"{name} #"}.get(seen[name], f"{name} #{seen[name]}")] = position
    records = []
    first = min(positions.values(), default=0)
    for row in rows:
        # Pasted tables repeat their header, and one that is merged down repeats its first cell.
        is_merged = row.number == header.number + 1 and row.cells[first:][:1] == [
            header.cells[first]
        ]
        if row.cells != header.cells and not is_merged:
            padded = row.cells + [""] * (len(header.cells) - len(row.cells))
            cells = {name: padded[at] for name, at in positions.items()}
            records.append(Record(f"{path.name}, row {row.number}", cells))
    return list(positions), records
