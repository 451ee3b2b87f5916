"""How a label sheet is read: its table, and what each column means."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedlens.data.names import id_key, patient_id, same_name, side_name, split_name, tokens, word
from fedlens.data.sources.sheets.columns import (
    NAMES,
    find_groups,
    find_roles,
    find_sources,
    group_columns,
    named_columns,
    split_of,
)
from fedlens.data.sources.sheets.findings import finding_columns
from fedlens.data.sources.sheets.keys import (
    choose_key,
    filled_down,
    is_given_once,
    is_mask_column,
    read_label_table,
    refuse_rounded,
)
from fedlens.data.sources.sheets.labels import Labels, Line, choose_labels, typed
from fedlens.data.sources.sheets.matching import ImageIndex
from fedlens.data.sources.sheets.shapes import ShapeColumns
from fedlens.data.sources.sheets.table import Record, SheetTable
from fedlens.errors import DataError, listed
from fedlens.params.source import Sheet
from fedlens.params.target import Kind

_KEY_MEANS = {
    "file": "the file name",
    "study": "the study UID",
    "accession": "the accession number",
    "patient": "the patient id",
    "folder": "the folder's name",
}


@dataclass(frozen=True)
class JoinedSheet:
    """Which images each row of a sheet is about."""

    table: SheetTable
    """With one row for each image or side."""
    joined: list[str]
    kind: str
    roles: dict[str, str]
    filled: list[str]
    """The columns whose blank cells repeat the id above them."""

    @property
    def key(self) -> str:
        return self.joined[0] if len(self.joined) == 1 else FILE

    def side(self, record: Record) -> str | None:
        column = self.roles.get("laterality")
        return side_name(record.cells[column]) if column else None

    def matches(self, index: ImageIndex) -> Iterator[tuple[Record, list[Path], list[Path]]]:
        """Yield each row with its images, and the files or folders that its key names."""
        keys, roles = [record.cells[self.key] for record in self.table.records], self.roles
        find, known = index.matcher(self.kind, keys), index.known
        for record, value in zip(self.table.records, keys, strict=True):
            paths, side = find(value) if value else [], self.side(record)
            if len(paths) > 1 and "site" in roles:  # Ids are per site, and so are file names.
                site = word(record.cells[roles["site"]])
                paths = [path for path in paths if site in map(word, path.parts)] or paths
            if len(paths) > 1 and "split" in roles and self.kind in ("file", "folder"):
                split = split_name(split_of(record, roles["split"]))
                paths = [path for path in paths if known[path].get("split") == split] or paths
            if self.kind != "file" and side in ("L", "R"):
                paths = [path for path in paths if known[path]["laterality"] in (side, None)]
            named = paths if self.kind == "file" else []
            if self.kind == "folder":
                above = {parent for path in paths for parent in path.parents}
                named = [place for place in index.by_folder.folders(value) if place in above]
            yield record, paths, named


@dataclass(frozen=True)
class Reading(JoinedSheet):
    labels: Labels
    groups: list[str]
    extra: list[str]
    """The columns that the manifest keeps."""
    line: Line
    cautions: list[str] = field(default_factory=list)

    @property
    def masks(self) -> list[str]:
        return list(filter(is_mask_column, self.extra))

    @property
    def notes(self) -> list[str]:
        keys = " and ".join(f"'{name}'" for name in self.joined)
        joins = "joins" if len(self.joined) == 1 else "join"
        parts = [
            f"The sheet's {keys} {joins} on {_KEY_MEANS[self.kind]}",
            str(self.labels),
            *(f"'{column}' is the {role}" for role, column in self.roles.items()),
            *(f"the images of one '{column}' stay together" for column in self.groups),
            *(["the images of one row stay together"] if len(self.joined) > 1 else []),
            *(f"a blank '{column}' repeats the one above it" for column in self.filled),
            *([f"kept as they are: {listed(self.extra, 20)}"] if self.extra else []),
        ]
        return ["; ".join(parts) + "."]

    @property
    def settings(self) -> dict[str, Any]:
        """The sheet's params that say all this."""

        def one_or_list(columns: list[str]) -> str | list[str]:
            return columns[0] if len(columns) == 1 else columns

        chosen = {
            "tab": self.table.tab,
            "encoding": "utf" not in (self.table.encoding or "utf") and self.table.encoding,
            "join": one_or_list(self.joined),
            "join_on": self.kind,
            "label": one_or_list(self.labels.columns),
            "finding": self.labels.finding,
            **self.roles,
            "group": one_or_list(self.groups),
        }
        return {key: value for key, value in chosen.items() if value}

    def groups_of(self, records: Sequence[Record], by_site: Collection[str]) -> tuple[str, ...]:
        """List the keys of these rows' groups. Each site numbers the columns `by_site` anew."""
        places = {record.where for record in records if len(self.joined) > 1}
        for column in self.groups:
            for site, value in self.ids(column, records):
                places.add(f"{column}/{site * (column in by_site)}/{value}")
        return tuple(sorted(places))

    def ids(self, column: str, records: Sequence[Record]) -> set[tuple[str, str]]:
        """Give the distinct pairs of a site and an id that these rows have in the column."""
        return {
            (
                same_name(record.cells.get(self.roles.get("site", ""), "")),
                id_key(record.cells[column]),
            )
            for record in records
            if patient_id(record.cells[column])
        }


def join_sheet(
    table: SheetTable, sheet: Sheet, index: ImageIndex, root: Path, fill: bool | None
) -> JoinedSheet:
    """Find the key and the roles.

    `fill` says whether a blank patient repeats the one above; None infers.
    """
    joined, kind = choose_key(table, sheet, index, root)
    if len(joined) > 1:
        table = by_file(table, joined)
    elif kind != "file":
        table = by_side(table, sheet.label)
    roles = find_roles(table, sheet)
    patient = roles.get("patient")
    ids = [name for name in group_columns(table, sheet) if name not in (*joined, patient)]
    filled = [name for name in ids if is_given_once(table, name)]
    if patient and (is_given_once(table, patient) if fill is None else fill):
        filled.append(patient)
    for name in filled:
        table = filled_down(table, name)
    return JoinedSheet(table, joined, kind, roles, filled)


def read_sheet(
    sheet: Sheet, index: ImageIndex, root: Path, line: Line, fill: bool | None, target: Kind
) -> Reading:
    """Read the sheet: how it joins the images, and where it has their labels."""
    listed_findings = (
        () if target != "multilabel" or isinstance(sheet.label, str) else sheet.label or ()
    )
    if len(listed_findings) > 1:  # A site may lack a finding's column, so none is insisted on.
        sheet = sheet.model_copy(update={"label": None})
    rows = join_sheet(read_label_table(sheet, index), sheet, index, root, fill)
    table, key, roles, patient = rows.table, rows.key, rows.roles, rows.roles.get("patient")
    used = {key, *roles.values(), *named_columns(table, sheet.ignore)}
    free = [name for name in table.columns if name not in used]
    groups, doubtful = find_groups(table, sheet, free, roles)
    drawn = ShapeColumns.of(table)
    aside = {*groups, *(drawn.columns + drawn.frame if drawn else ())}
    candidates = [name for name in free if name not in aside]
    labels: Labels | None = None
    if target == "multilabel":
        labels = finding_columns(table, listed_findings, candidates, sheet.label)
    labels = labels or choose_labels(table, sheet, candidates, line, target)
    groups = [name for name in groups if name not in labels.columns]
    kept = {*free, roles.get("laterality")} - set(labels.columns)
    extra = [name for name in table.columns if name in kept]
    refuse_rounded(table, [key, *groups, *filter(None, [patient])])
    if doubtful := [name for name in doubtful if name in kept]:
        examples = [f"'{name}' ({listed(list(table.values[name]), 4)})" for name in doubtful]
        raise DataError(
            f"In {table.path}, {listed(examples)} may be an id, but has few values. If the images "
            "that share a value are of one patient, lesion or clip, add "
            f"{line('group', _as_list(groups + doubtful))}. If not, add "
            f"{line('group', _as_list(groups))}."
        )
    cautions = list(_cautions(table, sheet, roles, extra, line))
    return Reading(
        **vars(rows), labels=labels, groups=groups, extra=extra, line=line, cautions=cautions
    )


def _as_list(columns: Sequence[str]) -> str:
    return f"[{','.join(map(typed, columns))}]"


def _cautions(
    table: SheetTable, sheet: Sheet, roles: Collection[str], extra: list[str], line: Line
) -> Iterator[str]:
    if table.encoding == "cp1252" and not sheet.encoding:
        yield (
            "The sheet is not UTF-8, and is read as Windows-1252, which is for western Europe. If "
            f"names look wrong, give its encoding, as in {line('encoding', 'cp1250')}."
        )
    for name in () if "site" in roles else find_sources(table, extra):
        yield (
            f"The sheet's '{name}' may say where each image comes from. If its values are "
            f"hospitals, make them the sites with {line('site', typed(name))}."
        )
    for name in extra:
        if re.fullmatch(r"(k|cv|strat)?folds?(id|no|number)?", word(name)):
            yield (
                f"The sheet's '{name}' is not used, since fedlens draws folds itself, by group "
                "(data.split.folds). To keep one as the test, give a column of train and test."
            )


FILE, SIDE = "image of the row", "Laterality"


def by_file(table: SheetTable, columns: Sequence[str]) -> SheetTable:
    """Unfold by file: the columns become `FILE`, and `Left-Grade` and `Right-Grade` `Grade`."""
    common = set.intersection(*map(_marks, columns))
    others = [name for name in table.columns if name not in columns]
    paired = _paired(others, [_marks(name) - common for name in columns], sides_alone=True)
    unfolded = _unfold(table, {FILE: list(columns), **paired}, {})
    return replace(unfolded, records=[record for record in unfolded.records if record.cells[FILE]])


def by_side(table: SheetTable, label: object) -> SheetTable:
    """Unfold by side, where each side has a label column and the images say which they show."""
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
    """Return the columns that each part has one of, under their name without the part's own words.

    With `sides_alone`, a `Right-Grade` without a partner counts too, and is blank for the left.
    """
    by_title: dict[str, dict[int, str]] = {}
    titles: dict[str, str] = {}
    for column in columns:
        for number, marks in enumerate(parts):
            if marks and marks <= _marks(column):
                rest = " ".join(t for t in tokens(column) if _mark(t) not in marks) or "label"
                by_title.setdefault(titles.setdefault(word(rest), rest), {})[number] = column
    return {
        title: [paired.get(number, "") for number in range(len(parts))]
        for title, paired in by_title.items()
        if len(paired) == len(parts)
        or (sides_alone and all(marks <= {"L", "R"} for marks in parts))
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
