"""Finding the table in a sheet: its header, under any title rows, and its records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedlens.data.names import tidy, word
from fedlens.data.sources.sheets.cells import Row, read_tabs
from fedlens.errors import DataError, listed, suggest

_MOST_TITLE_ROWS = 50


@dataclass(frozen=True)
class Record:
    where: str
    """The file and row, for messages."""
    cells: dict[str, str]


@dataclass(frozen=True)
class SheetTable:
    path: Path
    columns: list[str]
    records: list[Record]

    def column(self, name: str) -> str:
        """The column's own spelling."""
        found = [column for column in self.columns if word(column) == word(name)]
        if not found:
            raise DataError(f"{self.path} has no column '{name}'. {suggest(name, self.columns)}")
        if len(found) > 1 and (name not in found or f"{name} #" in found):
            raise DataError(f"{self.path} has several columns called '{name}'. Rename all but one.")
        return name if name in found else found[0]


def read_table(
    path: Path,
    is_header: Callable[[set[str]], bool],
    remedy: str,
    tab: str | None = None,
    encoding: str | None = None,
) -> SheetTable:
    """The table under the first row whose cells, as `names.word`s, satisfy `is_header`."""
    tabs = read_tabs(path, encoding)
    if tab is not None:
        if tab not in tabs:
            raise DataError(f"{path} has no worksheet '{tab}'. {suggest(tab, tabs)}")
        tabs = {tab: tabs[tab]}
    tables = {}
    for name, rows in tabs.items():
        for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
            if is_header(set(map(word, row.cells))):
                if not name:
                    _refuse_overlong_rows(path, row, rows[index + 1 :])
                tables[name] = _table(path, row, rows[index + 1 :])
                break
    if len(tables) > 1:
        raise DataError(
            f"{path} has labels in several worksheets: {listed(list(tables))}. Name one with "
            "sheet.tab, or copy them into one."
        )
    if not tables:
        top = [[c for c in row.cells if c] for rows in tabs.values() for row in rows[:10]]
        seen = f"Its top row has: {listed(max(top, key=len), 20)}." if top else "It is empty."
        raise DataError(f"The columns that fedlens needs are not in {path}. {seen} {remedy}")
    return tables.popitem()[1]


def read_columns(path: Path, required: Sequence[str]) -> SheetTable:
    """A table of known shape, with the required columns under exactly the given names."""
    words = {word(name) for name in required}
    table = read_table(path, words.__le__, f"It needs the columns {listed(required)}.")
    renamed = {table.column(name): name for name in required}
    records = [
        Record(record.where, {renamed.get(key, key): cell for key, cell in record.cells.items()})
        for record in table.records
    ]
    return SheetTable(path, [renamed.get(name, name) for name in table.columns], records)


def _refuse_overlong_rows(path: Path, header: Row, rows: Sequence[Row]) -> None:
    """In a text file, a stray separator shifts every later cell into the wrong column."""
    if overlong := [row.number for row in rows if any(row.cells[len(header.cells) :])]:
        raise DataError(
            f"{path} has more cells than its header in row(s) {listed(overlong)}. Put quotes "
            "around text that holds the separator."
        )


def _table(path: Path, header: Row, rows: Sequence[Row]) -> SheetTable:
    positions: dict[str, int] = {}
    for position, cell in enumerate(header.cells):
        if name := tidy(cell):
            while name in positions:
                name += " #"
            positions[name] = position
    records = []
    for row in rows:
        cells = {name: (row.cells[at:] or [""])[0] for name, at in positions.items()}
        if row.cells != header.cells:  # Pasted tables repeat their header.
            records.append(Record(f"{path.name}, row {row.number}", cells))
    return SheetTable(path, list(positions), records)
