"""Which column of a label sheet says what images a row is about."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from fedlens.data.names import without_zeros, word, words
from fedlens.data.sources.sheets.columns import NAMES, find_roles, named_columns
from fedlens.data.sources.sheets.matching import KEY_KINDS, ImageIndex
from fedlens.data.sources.sheets.table import Record, SheetTable, read_table
from fedlens.errors import DataError, listed
from fedlens.params.source import Sheet

_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")
_PADDED_WITH_ZEROS = re.compile(r"[1-9]\d{5,}0{6}")


def refuse_rounded(table: SheetTable, columns: Iterable[str]) -> None:
    """Stop if long ids have lost their last digits, since different ones are then equal."""
    for column in columns:
        values = table.values[column]
        rounded = list(filter(_SCIENTIFIC.fullmatch, values))
        if len(padded := list(filter(_PADDED_WITH_ZEROS.fullmatch, values))) > len(values) / 2:
            rounded += padded
        if rounded:
            raise DataError(
                f"In {table.path}, a spreadsheet has rounded the ids in '{column}', such as "
                f"{rounded[0]}, so their last digits are lost. Export the sheet again from its "
                "source, with that column as text."
            )


def is_given_once(table: SheetTable, column: str) -> bool:
    """Say whether each id is written once, and most have blank cells under them."""
    cells = list({record.where: record.cells[column] for record in table.body}.values())
    ids = list(filter(None, cells))
    heads = sum(bool(cell and not below) for cell, below in pairwise(cells))
    return len(set(ids)) == len(ids) and heads > max(1, 0.6 * len(ids)) and bool(cells[0])


def filled_down(table: SheetTable, column: str) -> SheetTable:
    """Give each blank cell of the column the value above it."""
    body, records, above = set(map(id, table.body)), [], ""
    for record in table.records:
        if id(record) in body:
            above = record.cells[column] or above
            records.append(Record(record.where, record.cells | {column: above}))
        else:
            records.append(record)
    return replace(table, records=records)


_VAGUE = frozenset({"id", "name", "studyid", "examid"})
_ANY_NAME = _VAGUE.union(*(NAMES[kind] for kind in KEY_KINDS))
_OF_MASKS = frozenset({"mask", "masks", "seg", "segmentation"})
_HOW_TO_JOIN = (
    "Rows join on the name of a file or a folder, or on a DICOM PatientID, accession number or "
    "study UID. Name the column with sheet.join; where file names hold the patient, set the site's "
    "patient_pattern."
)


class Key(NamedTuple):
    columns: list[str]
    """Several, if each row names several files."""
    kind: str


def read_label_table(sheet: Sheet, index: ImageIndex) -> SheetTable:
    def as_words(names: str | tuple[str, ...] | None) -> set[str]:
        return set(map(word, [names] if isinstance(names, str) else names or ()))

    wanted = (_ANY_NAME | as_words(sheet.join), NAMES["label"] | as_words(sheet.label))
    return read_table(
        sheet.path,
        lambda headings: all(headings & names for names in wanted),
        f"No column has values that match an image. {_HOW_TO_JOIN}",
        sheet.tab,
        sheet.encoding,
        index.matching,
    )


def is_mask_column(name: str) -> bool:
    return bool(words(name) & _OF_MASKS)


def choose_key(table: SheetTable, sheet: Sheet, index: ImageIndex, root: Path) -> Key:
    """Return the most specific key that finds any image.

    Rows that it misses are reported, not rescued.
    """
    joined = named_columns(table, sheet.join)
    if len(joined) > 1:
        return Key(joined, "file")
    search = _Search(table, index, [sheet.join_on] if sheet.join_on else list(KEY_KINDS))
    given = (sheet.ignore, sheet.site, sheet.laterality, sheet.split)
    taken = {name for names in given for name in named_columns(table, names)}
    free = joined or [n for n in table.columns if n not in taken and not is_mask_column(n)]
    if not joined and (files := search.file_columns(free)):
        if len(files) == 1 and word(files[0]) not in NAMES["file"]:
            search.refuse_rivals(files[0], "file", free)
        return Key(files, "file")
    # A key's name may be that of the patient, whose column `find_roles` knows in more spellings.
    patient = find_roles(table, sheet.model_copy(update={"label": None}), ()).get("patient")
    for column, kind in search.by_name(free, patient, any_name=bool(joined)):
        if search.reached(column, kind) is not None:
            if word(column) not in NAMES[kind]:
                search.refuse_rivals(column, kind, free)
            return Key([column], kind)
    if key := search.by_values(free):
        return key
    refuse_rounded(table, (name for name in free if joined or word(name) in _ANY_NAME))
    tried = listed(free, 20) or "no column"
    raise DataError(
        f"No row of {table.path} matches an image in {root} (tried {tried}). {_HOW_TO_JOIN}"
    )


class _Search:
    def __init__(self, table: SheetTable, index: ImageIndex, kinds: list[str]) -> None:
        self._table, self._index, self._kinds = table, index, kinds
        self._most = min(len(table.body), len(index))

    def reached(self, column: str, kind: str) -> set[Path] | None:
        keys = {record.cells[column] for record in self._table.records} - {""}
        return self._index.reached(kind, keys)

    def refuse_rivals(self, key: str, kind: str, free: list[str]) -> None:
        """Stop if the key may only count the rows, and another column names the images too."""
        if not self._is_numeric(key):
            return
        key_cells, least = self._cells(key), 0.8 * len(self.reached(key, kind) or ())
        rivals = [
            name
            for name in free
            if len(self._table.values[name]) >= 0.8 * min(len(self._table.values[key]), self._most)
            and self._cells(name) != key_cells
            and not (self._counts_rows(name) and not self._counts_rows(key))
            and len(self.reached(name, kind) or ()) >= max(least, 1)
        ]
        if rivals:
            raise self._doubt([key, *rivals])

    def file_columns(self, free: list[str]) -> list[str]:
        """Return the column that names most files, and any others that name different files."""
        roles = {}
        for name in free if "file" in self._kinds else ():
            is_named = word(name) in NAMES["file"]
            # Numbers match numbered files by chance, and a patient's id may be more than a file's.
            is_likely = words(name) & NAMES["file"] or not (
                self._is_numeric(name) or word(name) in _ANY_NAME - _VAGUE
            )
            reached = self.reached(name, "file") if is_named or is_likely else None
            if reached is not None and (is_named or 4 * len(reached) > self._most):
                roles[name] = reached
        chosen: list[str] = []
        covered: set[Path] = set()
        for name in sorted(roles, key=lambda n: (-len(roles[n]), word(n) not in NAMES["file"])):
            if not chosen or (roles[name] and covered.isdisjoint(roles[name])):
                chosen.append(name)
                covered |= roles[name]
        return sorted(chosen, key=free.index)

    def by_name(
        self, free: list[str], patient: str | None, any_name: bool
    ) -> Iterator[tuple[str, str]]:
        for kind in self._kinds:
            for name in free:
                if word(name) in NAMES[kind] or (kind, name) == ("patient", patient):
                    yield name, kind
        # A name says what a column usually holds; a patient's id can also be the file's name.
        for name in sorted(free, key=lambda name: name == patient):
            if any_name or word(name) in _VAGUE or name == patient:
                yield from ((name, kind) for kind in self._kinds)

    def by_values(self, free: list[str]) -> Key | None:
        for kind in self._kinds:
            # Ages and grades match numbered images too, but they repeat.
            unique = (n for n in free if 2 * len(self._table.values[n]) > len(self._table.body))
            likely = unique if kind in ("file", "folder") else free
            counts = {name: len(self.reached(name, kind) or ()) for name in likely}
            least = max(self._most / 2, 0.8 * max(counts.values(), default=0), 1)
            matched = [name for name, count in counts.items() if count >= least]
            if len(matched) > 1:
                raise self._doubt(matched)
            if matched:
                return Key(matched, kind)
        return None

    def _doubt(self, columns: list[str]) -> DataError:
        return DataError(
            f"In {self._table.path}, the values of each of {listed(columns)} match images. "
            "Name the one that identifies them with sheet.join."
        )

    def _cells(self, column: str) -> list[str]:
        return [without_zeros(record.cells[column]) for record in self._table.body]

    def _counts_rows(self, column: str) -> bool:
        cells = self._cells(column)
        return any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))

    def _is_numeric(self, column: str) -> bool:
        values = self._table.values[column]
        return sum(value.replace(".", "").isdecimal() for value in values) >= len(values) / 2
