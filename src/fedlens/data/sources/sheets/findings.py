"""A sheet with a column for each finding, whose cells say yes, no, or that it is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fedlens.data.names import folded, word
from fedlens.data.sources.sheets.columns import NAMES, mark_of
from fedlens.data.sources.sheets.labels import Labels, flag_columns, is_uncertain
from fedlens.data.sources.sheets.table import Record, SheetTable
from fedlens.errors import DataError, listed, suggest
from fedlens.targets.findings import NO_FINDING, UNKNOWN_MARK, findings_text

_WORDS = dict.fromkeys(("present", "positive", "pos", "+"), True) | dict.fromkeys(
    ("absent", "negative", "neg"), False
)


@dataclass(frozen=True)
class FindingColumns(Labels):
    names: list[str] = field(default_factory=list)
    """Of the findings in `columns`, as the params spell them."""
    lacking: list[str] = field(default_factory=list)
    """Those that this sheet has no column for."""
    ticked: list[str] = field(default_factory=list)
    """The columns that say yes and never no, so that a blank is a no."""

    def __str__(self) -> str:
        blank = f" (a blank is a no in {listed(self.ticked, 20)})" if self.ticked else ""
        return f"the findings are {listed(self.columns, 20)}{blank}"

    def cell(self, record: Record) -> str:
        marks = {n: self._mark(record, c) for n, c in zip(self.names, self.columns, strict=True)}
        unknown = [name for name, mark in marks.items() if mark is None]
        if len(unknown) == len(marks):
            return ""
        return findings_text(filter(marks.get, marks), [*unknown, *self.lacking])

    def _mark(self, record: Record, column: str) -> bool | None:
        if not (cell := record.cells[column]):
            return False if column in self.ticked else None
        if (mark := _yes_or_no(cell)) is None and not (is_uncertain(cell) or record.is_total):
            raise DataError(
                f"{record.where}: '{cell}' in '{column}' is no yes or no. Write 1 or 0, or -1 if "
                "it is unknown."
            )
        return mark


def _yes_or_no(cell: str) -> bool | None:
    return _WORDS.get(folded(cell), mark_of(cell))


def finding_columns(
    table: SheetTable, listed_names: Sequence[str], free: Sequence[str], label: object
) -> FindingColumns | None:
    """Return the columns in the params or, if no column lists findings, all of yes and no."""
    if len(listed_names) > 1:
        by_word = {word(column): column for column in table.columns}
        present = {name: table.column(name) for name in listed_names if word(name) in by_word}
        if not present:
            raise DataError(
                f"{table.path} has none of the columns {listed(listed_names)}. "
                f"{suggest(listed_names[0], table.columns)}"
            )
    elif not label and len(flags := flag_columns(table, free)) > 1:
        present = {column: column for column in flags if word(column) not in NAMES["label"]}
    else:
        return None
    if odd := [n for n in present if "|" in n or n.endswith(UNKNOWN_MARK) or n == NO_FINDING]:
        raise DataError(
            f"A finding cannot be called '{odd[0]}'. List the findings in data.target.columns, "
            f"without any | or {UNKNOWN_MARK}, and without '{NO_FINDING}'."
        )
    columns = list(present.values())
    ticked = [c for c in columns if {*map(_yes_or_no, table.values[c])} - {None} == {True}]
    lacking = [name for name in listed_names if name not in present]
    return FindingColumns(columns, True, None, "multilabel", list(present), lacking, ticked)
