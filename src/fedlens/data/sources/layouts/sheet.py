"""Images in any folders, labelled by the rows of a sheet."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedlens.data import names
from fedlens.data.groups import patient_of
from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.layouts.ids import is_numbered_by_site
from fedlens.data.sources.layouts.levels import read_levels
from fedlens.data.sources.sheets.columns import split_of
from fedlens.data.sources.sheets.labels import one_against_the_rest, several_findings
from fedlens.data.sources.sheets.matching import FileMatcher, ImageIndex, Known, side_shown
from fedlens.data.sources.sheets.reading import Reading, read_sheet
from fedlens.data.sources.sheets.shapes import Shape, ShapeColumns
from fedlens.data.sources.sheets.table import Record
from fedlens.errors import DataError

Rows = dict[Path, list[Record]]


def read(folder: Folder) -> list[Sample]:
    if (settings := folder.source.sheet) is None:
        raise DataError("The layout 'sheet' needs the site's sheet.path. Add it.")
    originals = folder.originals
    if not (described := _describe(folder, list(originals.masks))):
        return []
    # A row may name an augmented copy, unless an original has that name too.
    stems, bare = {path.stem for path in described}, {"patient": None, "laterality": None}
    known = {**described, **{path: bare for path in originals.copies if path.stem not in stems}}
    index = ImageIndex(known, folder.root)
    fill = (blanks := folder.source.missing_patient) and blanks == "above"
    kind = folder.target.kind
    sheet = read_sheet(
        settings, index, folder.root, lambda k, v: folder.setting(f"sheet.{k}", v), fill, kind
    )
    folder.notes += sheet.notes
    folder.cautions += sheet.cautions
    folder.inferred["sheet"] = sheet.settings
    folder.left_out[settings.path] = "it is the label sheet"

    rows_of, folder_of = _join(folder, sheet, index)
    by_site = [
        name
        for name in sheet.groups
        if is_numbered_by_site(folder, f"values of '{name}'", sheet.ids(name, sheet.table.body))
    ]
    masks = originals.masks | _named_masks(folder, sheet, rows_of)
    shapes = _shapes(folder, sheet, {p: rows for p, rows in rows_of.items() if not masks.get(p)})
    samples = []
    for path, fields in sorted(known.items()):
        rows = rows_of.get(path, [])
        # A copy that has a row of its own is meant as a sample.
        is_meant = path not in folder.left_out or (rows and sheet.kind == "file")
        if path in folder.scanner.unreadable or not is_meant:
            continue
        if problem := _problem(folder, sheet, path, rows, fields["laterality"]):
            folder.refuse(path, problem)
            continue
        cells = rows[0].cells
        given = {role: names.tidy(cells[column]) for role, column in sheet.roles.items()}
        split = split_of(rows[0], sheet.roles["split"]) if "split" in given else ""
        samples.append(
            Sample(
                path,
                sheet.labels.of(rows)[0],
                (sheet.kind == "patient" and fields["patient"])
                or names.patient_id(given.get("patient"))
                or fields["patient"],
                masks.get(path, ()),
                given.get("site") or fields.get("site"),
                names.split_name(split) or fields.get("split"),
                {name: cells[name] for name in sheet.extra},
                shapes.get(path, ()),
                (*sheet.groups_of(rows, by_site), *folder_of.get(path, ())),
            )
        )
    _check_findings(folder, sheet, samples, rows_of)
    return [replace(sample, label=_written(sample.label)) for sample in samples]


def _written(label: str) -> str:
    """Return a label as it is meant.

    A list of one finding, as Python writes it, is that finding.
    """
    return re.sub(r"""^\[(['"])([^'"]+)\1\]$""", r"\2", label)


def _describe(folder: Folder, paths: list[Path]) -> Known:
    facts = folder.scanner.scan(paths)
    known = {}
    for path, levels in zip(paths, read_levels(folder, paths, labelled=False), strict=True):
        if path not in folder.scanner.documents:
            header = facts[path].header if path in facts else {}
            known[path] = {
                **header,
                **levels,
                "patient": patient_of(path, folder.source, levels.get("patient"), header),
                "laterality": side_shown(path, header),
            }
    return known


def _join(folder: Folder, sheet: Reading, index: ImageIndex) -> tuple[Rows, dict[Path, list[str]]]:
    """Find each image's rows, and the folders by which they name it."""
    no_samples = [p for p in (*folder.left_out, *folder.scanner.documents) if p not in index.known]
    is_no_sample = FileMatcher(no_samples, folder.root, ())
    rows_of: Rows = defaultdict(list)
    folder_of: dict[Path, list[str]] = defaultdict(list)
    for record, paths, named in sheet.matches(index):
        value, side = record.cells[sheet.key], sheet.side(record)
        if len(named) > 1:
            reason = f"'{value}' fits {len(named)} {sheet.kind}s; give its folder too"
            folder.unmatched.append(f"{record.where}: {reason}")
        elif paths:
            for path in paths:
                rows_of[path].append(record)
                folder_of[path] += [str(place) for place in named if place != path]
        elif not (_is_remark(record, sheet) or is_no_sample(value)):
            folder.unmatched.append(
                f"{record.where}: no image matches '{value}' {side or ''}".strip()
            )
    return rows_of, folder_of


def _named_masks(folder: Folder, sheet: Reading, rows_of: Rows) -> dict[Path, tuple[Path, ...]]:
    """Return the masks that a column such as `mask_path` names."""
    masks: dict[Path, tuple[Path, ...]] = {}
    for column in sheet.masks:
        find = FileMatcher((p for p in folder.images if p not in rows_of), folder.root, ())
        for path, rows in rows_of.items():
            for files in map(find, filter(None, {row.cells[column] for row in rows})):
                if len(files) == 1:
                    masks[path] = tuple(sorted({*masks.get(path, ()), *files}))
                    folder.left_out[files[0]] = "it is a mask"
    return masks


def _shapes(folder: Folder, sheet: Reading, unmasked: Rows) -> dict[Path, tuple[Shape, ...]]:
    """Return the sheet's shapes for the images that have no mask, which would say more."""
    drawn = ShapeColumns.of(sheet.table)
    if folder.source.masks or not drawn:
        return {}
    if (labels := sheet.labels).finding:
        unmasked = {p: list(filter(labels.has_finding, rows)) for p, rows in unmasked.items()}
    is_free = set(drawn.columns) <= set(sheet.extra)
    if shapes := folder.read_shapes(drawn, unmasked) if is_free else {}:
        rows = Counter(id(record) for path in shapes for record in unmasked[path])
        if max(rows.values()) > 1:
            raise DataError(
                f"{sheet.table.path} has boxes in rows that are about several images, so it does "
                "not say which image each is on. Add a column with the file's name, or leave the "
                f"boxes out with {folder.setting('masks', 'none')}."
            )
        folder.notes.append(str(drawn))
    return shapes


def _is_remark(record: Record, sheet: Reading) -> bool:
    """Return whether a row is a footnote or a total, which labels nothing."""
    is_prose = " " in record.cells[sheet.key] or not record.cells[sheet.key]
    return record.is_total or (is_prose and not sheet.labels.cell(record))


def _problem(
    folder: Folder, sheet: Reading, path: Path, records: Sequence[Record], side: str | None
) -> str | None:
    if not records:
        return "no row matches it"
    where = "; ".join(record.where for record in records[:4])
    values = {
        role: {names.folded(record.cells[column]) for record in records}
        for role, column in sheet.roles.items()
    } | {"label": set(sheet.labels.of(records))}
    if sheet.kind != "file" and any(values.get("laterality", ())):
        if any(value and not names.side_name(value) for value in values["laterality"]):
            return f"the laterality is not left, right or both ({where})"
        if side is None and {sheet.side(record) for record in records} in ({"L"}, {"R"}):
            return f"its row is about one side, and the image does not say which it shows ({where})"
    for role in ("label", "site", "split", "patient"):
        if len(values.get(role, ())) > 1:
            return f"its rows disagree on the {role} ({where})"
        if role in ("label", "site") and role in values:
            (value,) = values[role]
            if folder.is_blank(value, path):
                remedy = folder.setting("sheet.not_missing", f"[{value}]")
                doubt = f"; '{value}' counts as missing, and if it is a {role}, add {remedy}"
                return f"its row has no {role} ({where}){doubt * value.isalpha()}"
    splits = [split_of(record, sheet.roles["split"]) for record in records if "split" in values]
    if any(split and not names.split_name(split) for split in splits):
        return f"its split is not train, val or test ({where})"
    return None


def _check_findings(folder: Folder, sheet: Reading, samples: list[Sample], rows_of: Rows) -> None:
    """Several findings may be in one cell, or have a row each."""
    if (labels := sheet.labels).finding or not folder.target.is_exclusive:
        return
    classes = Counter(sample.label for sample in samples)
    if said := several_findings(classes, folder.classes, sheet.line):
        message, is_sure = said
        if is_sure:
            raise DataError(message)
        folder.cautions.append(message)
    if any(len(labels.of(rows)) > 1 for rows in rows_of.values()):
        findings = Counter(filter(None, map(labels.cell, sheet.table.body)))
        folder.remedies.append(
            "Where rows disagree because an image has several findings: "
            + one_against_the_rest(findings, sheet.line)
        )


LAYOUT = Layout(matches=lambda folder: folder.source.sheet is not None, read=read)
