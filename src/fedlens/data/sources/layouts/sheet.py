"""Images in any folders, labelled by the rows of a sheet."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fedlens.data import names
from fedlens.data.patients import patient_of
from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.layouts.companions import find_originals
from fedlens.data.sources.layouts.levels import read_levels
from fedlens.data.sources.sheets.columns import Columns, read_label_sheet
from fedlens.data.sources.sheets.matching import FileMatcher, IdMatcher
from fedlens.data.sources.sheets.shapes import ShapeColumns
from fedlens.data.sources.sheets.table import Record, SheetTable
from fedlens.errors import DataError, listed

Known = Mapping[Path, Mapping[str, str | None]]
"""What each image says of itself: its patient, accession, study, laterality, site and split."""

_TOTAL = re.compile(r"(grand )?totals?\b|sum\b|count\b|n ?=")
_KEY_MEANS = {
    "file": "the file name",
    "study": "the study UID",
    "accession": "the accession number",
    "patient": "the patient id",
}


def read(folder: Folder) -> list[Sample]:
    if folder.source.sheet is None:
        raise DataError("The layout 'sheet' needs the site's sheet.path. Add it.")
    table, columns = read_label_sheet(folder.source.sheet)
    originals = find_originals(folder.images, folder.root)
    folder.notes += originals.notes
    known = _describe(folder, list(originals.masks))
    if not known:
        return []
    key, kind, find = _choose_key(folder, table, columns, known)
    roles = columns.roles
    used = {key, *roles.values(), *map(table.column, folder.source.sheet.ignore)}
    extra = [name for name in table.columns if name not in used or name == roles.get("laterality")]
    folder.notes.append(
        f"The sheet's '{key}' joins on {_KEY_MEANS[kind]}; "
        + "; ".join(f"'{column}' is the {role}" for role, column in roles.items())
        + (f"; kept as they are: {listed(extra, 20)}." if extra else ".")
    )

    rows_of = _join(folder, table, key, kind, find, roles, known)
    shapes = {}
    if kind == "file" and not folder.source.masks and (drawn := ShapeColumns.of(table)):
        # A mask says more than a box around it.
        unmasked = {path: rows for path, rows in rows_of.items() if not originals.masks[path]}
        if set(drawn.columns) <= set(extra) and (shapes := folder.read_shapes(drawn, unmasked)):
            folder.notes.append(str(drawn))
    samples = []
    for path, own in known.items():
        if path in folder.scanner.unreadable:
            continue
        if problem := _problem(rows_of.get(path, []), roles, own, by_file=kind == "file"):
            folder.unmatched.append(f"{path}: {problem}")
            continue
        cells = rows_of[path][0].cells
        given = {role: names.tidy(cells[column]) for role, column in roles.items()}
        keyed = cells[key] if kind == "patient" else None
        samples.append(
            Sample(
                path,
                re.sub(r"^(\d+)[.,]0+$", r"\1", given["label"]),
                (keyed and own["patient"])
                or names.patient_id(given.get("patient"))
                or own["patient"],
                originals.masks[path],
                given.get("site") or own.get("site"),
                names.split_name(given.get("split", "")) or own.get("split"),
                {name: cells[name] for name in extra},
                shapes.get(path, ()),
            )
        )
    return samples


def _describe(folder: Folder, paths: list[Path]) -> Known:
    facts = folder.scanner.scan(paths)
    known = {}
    for path, levels in zip(paths, read_levels(folder, paths, labelled=False), strict=True):
        if path not in folder.scanner.documents:
            header = facts[path].header if path in facts else {}
            in_name = {names.side_name(part) for part in re.split(r"[\W_]+", path.stem)} & {
                "L",
                "R",
            }
            side = names.side_name(header.get("laterality", ""))
            known[path] = {
                **header,
                **levels,
                "patient": patient_of(path, folder.source, levels.get("patient"), header),
                "laterality": side or (in_name.pop() if len(in_name) == 1 else None),
            }
    return known


def _choose_key(
    folder: Folder, table: SheetTable, columns: Columns, known: Known
) -> tuple[str, str, Callable[[str], list[Path]]]:
    """The most specific key that finds any image. Rows that it misses are reported, not rescued."""
    for column, kind in columns.keys:
        keys = [record.cells[column] for record in table.records]
        find: Callable[[str], list[Path]] = (
            FileMatcher(known, folder.root, keys)
            if kind == "file"
            else IdMatcher({path: own.get(kind) for path, own in known.items()}, keys)
        )
        if any(find(key) for key in keys if key):
            return column, kind, find
    tried = listed(list(dict.fromkeys(column for column, _ in columns.keys))) or "no column"
    raise DataError(
        f"No row of {table.path} matches an image in {folder.root} (tried {tried}). Rows join on "
        "a file name, or on a DICOM PatientID, accession number or study UID. Name the column "
        "with sheet.join; where file names hold the patient, set the site's patient_pattern."
    )


def _join(
    folder: Folder,
    table: SheetTable,
    key: str,
    kind: str,
    find: Callable[[str], list[Path]],
    roles: Mapping[str, str],
    known: Known,
) -> dict[Path, list[Record]]:
    rows_of = defaultdict(list)
    for record in table.records:
        value, side = record.cells[key], _side(record, roles)
        paths = find(value) if value else []
        if len(paths) > 1 and "site" in roles:  # Ids are per site, and so are file names.
            site = names.word(record.cells[roles["site"]])
            paths = [path for path in paths if site in map(names.word, path.parts)] or paths
        if kind != "file" and side in ("L", "R"):
            paths = [path for path in paths if known[path]["laterality"] in (side, None)]
        if kind == "file" and len(paths) > 1:
            reason = f"'{value}' fits {len(paths)} files; give its folder too"
            folder.unmatched.append(f"{record.where}: {reason}")
        elif paths:
            for path in paths:
                rows_of[path].append(record)
        elif not _is_remark(record, key, roles["label"]):
            folder.unmatched.append(
                f"{record.where}: no image matches '{value}' {side or ''}".strip()
            )
    return rows_of


def _is_remark(record: Record, key: str, label: str) -> bool:
    """A footnote or a totals row, which labels nothing."""
    first = next((cell for cell in record.cells.values() if cell), "")
    is_prose = " " in record.cells[key] or not record.cells[key]
    return bool(_TOTAL.match(names.folded(first))) or (is_prose and not record.cells[label])


def _side(record: Record, roles: Mapping[str, str]) -> str | None:
    return names.side_name(record.cells[roles["laterality"]]) if "laterality" in roles else None


def _problem(
    records: Sequence[Record],
    roles: Mapping[str, str],
    own: Mapping[str, str | None],
    by_file: bool,
) -> str | None:
    if not records:
        return "no row matches it"
    where = "; ".join(record.where for record in records[:4])
    values = {
        role: {names.folded(record.cells[column]) for record in records}
        for role, column in roles.items()
    }
    if not by_file and any(values.get("laterality", ())):
        if any(value and not names.side_name(value) for value in values["laterality"]):
            return f"the laterality is not left, right or both ({where})"
        sides = {_side(record, roles) for record in records}
        if own["laterality"] is None and sides in ({"L"}, {"R"}):
            return f"its row is about one side, and the image does not say which it shows ({where})"
    for role in ("label", "site", "split", "patient"):
        if len(values.get(role, ())) > 1:
            return f"its rows disagree on the {role} ({where})"
        if role in ("label", "site") and any(map(names.is_missing, values.get(role, ()))):
            return f"its row has no {role} ({where})"
    if any(value and not names.split_name(value) for value in values.get("split", ())):
        return f"its split is not train, val or test ({where})"
    return None


LAYOUT = Layout(matches=lambda folder: folder.source.sheet is not None, read=read)
