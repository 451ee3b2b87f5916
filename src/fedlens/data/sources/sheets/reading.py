"""How a label sheet is read: its table, and what each column means."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fedlens.data.names import folded, patient_id, without_zeros, word
from fedlens.data.sources.sheets import unfolding
from fedlens.data.sources.sheets.columns import find_groups, find_roles, named_columns
from fedlens.data.sources.sheets.keys import choose_key, is_mask_column, read_label_table
from fedlens.data.sources.sheets.labels import Labels, Line, choose_labels
from fedlens.data.sources.sheets.matching import ImageIndex
from fedlens.data.sources.sheets.shapes import ShapeColumns
from fedlens.data.sources.sheets.table import Record, SheetTable
from fedlens.errors import listed
from fedlens.params.source import Sheet

_KEY_MEANS = {
    "file": "the file name",
    "study": "the study UID",
    "accession": "the accession number",
    "patient": "the patient id",
}


@dataclass(frozen=True)
class Reading:
    table: SheetTable
    """With one row for each image or side."""
    joined: list[str]
    kind: str
    labels: Labels
    roles: dict[str, str]
    groups: list[str]
    extra: list[str]
    """The columns that the manifest keeps."""
    line: Line
    cautions: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.joined[0] if len(self.joined) == 1 else unfolding.FILE

    @property
    def masks(self) -> list[str]:
        return list(filter(is_mask_column, self.extra))

    @property
    def notes(self) -> list[str]:
        keys = " and ".join(f"'{name}'" for name in self.joined)
        parts = [
            f"The sheet's {keys} join{'s' * (len(self.joined) == 1)} on {_KEY_MEANS[self.kind]}",
            str(self.labels),
            *(f"'{column}' is the {role}" for role, column in self.roles.items()),
            *(f"the images of one '{column}' stay together" for column in self.groups),
            *["the images of one row stay together"] * (len(self.joined) > 1),
            *[f"kept as they are: {listed(self.extra, 20)}"] * bool(self.extra),
        ]
        return ["; ".join(parts) + "."]

    @property
    def settings(self) -> dict[str, Any]:
        """The sheet's params that say all this."""

        def one_or_list(columns: list[str]) -> str | list[str]:
            return columns[0] if len(columns) == 1 else columns

        found = {
            "tab": self.table.tab,
            "encoding": "utf" not in (self.table.encoding or "utf") and self.table.encoding,
            "join": one_or_list(self.joined),
            "join_on": self.kind,
            "label": one_or_list(self.labels.columns),
            "finding": self.labels.finding,
            **self.roles,
            "group": one_or_list(self.groups),
        }
        return {key: value for key, value in found.items() if value}

    def groups_of(self, records: Sequence[Record]) -> tuple[str, ...]:
        found = {record.where for record in records if len(self.joined) > 1}
        for column in self.groups:
            for record in (record for record in records if patient_id(record.cells[column])):
                site = record.cells[self.roles["site"]] if column in self._by_site else ""
                found.add(f"{column}/{word(site)}/{without_zeros(folded(record.cells[column]))}")
        return tuple(sorted(found))

    @cached_property
    def _by_site(self) -> set[str]:
        """The group columns that each site numbers for itself, as many shared ids show."""
        found = set()
        for column in self.groups if "site" in self.roles else ():
            pairs = {(r.cells[column], word(r.cells[self.roles["site"]])) for r in self.table.body}
            if len(pairs) > 1.2 * len({value for value, _ in pairs}):
                found.add(column)
        return found


def read_sheet(sheet: Sheet, index: ImageIndex, root: Path, line: Line) -> Reading:
    table = read_label_table(sheet, index)
    joined, kind = choose_key(table, sheet, index, root)
    if len(joined) > 1:
        table = unfolding.by_file(table, joined)
    elif kind != "file":
        table = unfolding.by_side(table, sheet.label)
    key = joined[0] if len(joined) == 1 else unfolding.FILE
    roles = find_roles(table, sheet)
    used = {key, *roles.values(), *named_columns(table, sheet.ignore)}
    free = [name for name in table.columns if name not in used]
    groups, doubtful = find_groups(table, sheet, free, roles)
    drawn = ShapeColumns.of(table)
    aside = {*groups, *(drawn.columns + drawn.frame if drawn else ())}
    labels = choose_labels(table, sheet, [name for name in free if name not in aside], line)
    groups = [name for name in groups if name not in labels.columns]
    kept = {*free, roles.get("laterality")} - set(labels.columns)
    extra = [name for name in table.columns if name in kept]
    cautions = _cautions(table, sheet, [name for name in doubtful if name in kept], extra, line)
    return Reading(table, joined, kind, labels, roles, groups, extra, line, list(cautions))


def _cautions(
    table: SheetTable, sheet: Sheet, doubtful: list[str], extra: list[str], line: Line
) -> Iterator[str]:
    if table.encoding == "cp1252" and not sheet.encoding:
        yield (
            "The sheet is not UTF-8, and is read as Windows-1252, which is for western Europe. If "
            f"names look wrong, give its encoding, as in {line('encoding', 'cp1250')}."
        )
    for name in doubtful:
        yield (
            f"The sheet's '{name}' has too few values to be sure that it is an id, so its images "
            "can land in different splits. If it is one, name it with sheet.group."
        )
    for name in extra:
        if re.fullmatch(r"(k|cv|strat)?folds?(id|no|number)?", word(name)):
            yield (
                f"The sheet's '{name}' is not used, since fedlens draws folds itself, by group "
                "(data.split.folds). To keep one as the test, give a column of train and test."
            )
