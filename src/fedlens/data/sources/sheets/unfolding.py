"""Rows that are about several images, such as a left and a right eye, as a row for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedlens.data.names import side_name, tokens, word
from fedlens.data.sources.sheets.columns import NAMES
from fedlens.data.sources.sheets.table import Record, SheetTable

FILE, SIDE = "image of the row", "Laterality"


def by_file(table: SheetTable, columns: Sequence[str]) -> SheetTable:
    """The columns become `FILE`, and a pair such as `Left-Grade` and `Right-Grade` `Grade`."""
    common = set.intersection(*map(_marks, columns))
    others = [name for name in table.columns if name not in columns]
    paired = _paired(others, [_marks(name) - common for name in columns], sides_alone=True)
    unfolded = _unfold(table, {FILE: list(columns), **paired}, {})
    return replace(unfolded, records=[record for record in unfolded.records if record.cells[FILE]])


def by_side(table: SheetTable, label: object) -> SheetTable:
    """Where each side has a label column of its own, and the images say which side they show."""
    paired = _paired(table.columns, [{"L"}, {"R"}])
    if not set(map(word, paired)) & {*NAMES["label"], "grade", word(str(label))}:
        return table
    return _unfold(table, paired, {SIDE: ("left", "right")})


def _mark(token: str) -> str:
    return side_name(token) or token.casefold()


def _marks(name: str) -> set[str]:
    return set(map(_mark, tokens(name)))


def _paired(
    columns: Sequence[str], parts: Sequence[set[str]], sides_alone: bool = False
) -> dict[str, list[str]]:
    """The columns that each part has one of, under their name without the part's own words.

    With `sides_alone`, a `Right-Grade` without a partner counts too, and is blank for the left.
    """
    found: dict[str, dict[int, str]] = {}
    titles: dict[str, str] = {}
    for column in columns:
        for number, marks in enumerate(parts):
            if marks and marks <= _marks(column):
                rest = " ".join(t for t in tokens(column) if _mark(t) not in marks) or "label"
                found.setdefault(titles.setdefault(word(rest), rest), {})[number] = column
    return {
        title: [own.get(number, "") for number in range(len(parts))]
        for title, own in found.items()
        if len(own) == len(parts) or (sides_alone and all(marks <= {"L", "R"} for marks in parts))
    }


def _unfold(
    table: SheetTable, paired: Mapping[str, Sequence[str]], fixed: Mapping[str, Sequence[str]]
) -> SheetTable:
    used, titles = {name for names in paired.values() for name in names}, {*paired, *fixed}
    shared = {
        f"{name} of the row" if word(name) in map(word, titles) else name: name
        for name in table.columns
        if name not in used
    }
    records = [
        Record(
            record.where,
            {title: record.cells.get(names[part], "") for title, names in paired.items()}
            | {title: values[part] for title, values in fixed.items()}
            | {title: record.cells[name] for title, name in shared.items()},
        )
        for record in table.records
        if not record.is_total
        for part in range(len(next(iter(paired.values()))))
    ]
    return replace(
        table, columns=[*paired, *fixed, *shared], records=records, unfolded=tuple(paired)
    )
