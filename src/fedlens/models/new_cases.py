"""From files, and a sheet about them, to the cases that a stored model is to predict."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from fedlens.data.cases import CASE, case_keys, one_row_each
from fedlens.data.covariates import check_values, with_covariates
from fedlens.data.images.decode import Header, read_header
from fedlens.data.images.formats import UnusableImage
from fedlens.data.manifest_file import FRAMES, POSITION, SERIES, manifest_names
from fedlens.data.names import patient_id, same_name, word
from fedlens.data.sources.sheets.columns import find_role
from fedlens.data.sources.sheets.keys import read_label_table
from fedlens.data.sources.sheets.matching import ImageIndex, side_shown
from fedlens.data.sources.sheets.reading import join_sheet
from fedlens.data.sources.sheets.table import Record, SheetTable
from fedlens.errors import DataError, listed
from fedlens.models.bundle import Bundle
from fedlens.params.source import Sheet
from fedlens.storage.columns import IMAGES

SheetLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame
_NO_HEADER = Header("", {}, (0, 0))


def described(paths: Sequence[Path], sheet: SheetLike | None, bundle: Bundle) -> pd.DataFrame:
    """Return each file's `path` with its row of the sheet, which joins as it does for training."""
    files = pd.DataFrame({"path": pd.Series(map(str, paths), dtype=object)})
    if sheet is None:
        return files
    paths = [path.absolute() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    fields = {path: _header(path, bundle).fields for path in paths}
    index = ImageIndex({p: {**f, "laterality": side_shown(p, f)} for p, f in fields.items()}, root)
    settings = Sheet(path=Path("the table" if isinstance(sheet, pd.DataFrame) else sheet))
    with _advising():
        table = (
            _as_sheet(sheet)
            if isinstance(sheet, pd.DataFrame)
            else read_label_table(settings, index)
        )
        joined = join_sheet(table, settings, index, root, None)
    rows_of: dict[Path, list[dict[str, str]]] = defaultdict(list)
    # Without a patient's id, a row that names both eyes stands for one patient.
    is_by_row = "patient" not in joined.roles and len(joined.joined) > 1
    for record, images, named in joined.matches(index):
        whose = {"patient": record.where} if is_by_row else {}
        for path in images if len(named) < 2 else ():
            rows_of[path].append(record.cells | whose)
    needed = {*map(word, (*bundle.inputs.covariates, bundle.case or "", *joined.roles.values()))}

    def agree(rows: list[dict[str, str]]) -> bool:
        return len({str([row[c] for c in row if word(c) in needed]) for row in rows}) == 1

    if lacking := [path.name for path in paths if not agree(rows_of[path])]:
        raise DataError(
            f"{len(lacking):,} file(s) have no row in the sheet, or rows that disagree: "
            f"{listed(lacking, 3)}. Give each file, or each patient, one row."
        )
    rows = pd.DataFrame(rows_of[path][0] for path in paths)
    return rows.drop(columns=[name for name in rows if word(name) == "path"]).join(files)


@contextmanager
def _advising() -> Iterator[None]:
    """A sheet's params are for training, so say what helps here."""
    try:
        yield
    except DataError as error:
        raise DataError(
            f"{error} To predict, give the sheet one column each called file, patient and site."
        ) from error


def _as_sheet(table: pd.DataFrame) -> SheetTable:
    cells = table.convert_dtypes().astype("str").fillna("").rename(columns=str)
    records = [Record(f"row {at}", row) for at, row in enumerate(cells.to_dict("records"), 1)]
    return SheetTable(Path("the table"), [*cells], records)


def cases_of(table: pd.DataFrame, bundle: Bundle) -> pd.DataFrame:
    """Return a row for each case, as a manifest has it. `table` has a `path` for each file."""
    if "path" not in table:
        raise DataError("The table has no 'path' column. Add one that names the images.")
    paths = pd.Series(map(os.fspath, table["path"]), dtype=object)
    if bundle.reads_one_image:
        return pd.DataFrame({"path": paths, "digest": "", "crop": ""}, dtype=object)
    listing = table.filter([IMAGES]).reset_index(drop=True)  # Of a manifest's cases.
    given = table.drop(columns=listing.columns).reset_index(drop=True).rename(columns=str)
    given = given.astype("str").replace("", None)
    # In a manifest, `height` is the image's, and `sheet_height` the patient's.
    names = {
        old: new for old, new in manifest_names([*given]).items() if new == old or new not in given
    }
    headers = [_header(Path(path), bundle) if bundle.has_cases else _NO_HEADER for path in paths]

    def field(name: str) -> pd.Series:
        return pd.Series([header.fields.get(name) for header in headers], dtype="str")

    whose = _whose(given, bundle) if bundle.has_cases else {}
    rows = (
        given[[*names]]
        .rename(columns=names)
        .assign(
            path=paths,
            image_id=given.index.astype("str"),
            site=whose.get("site", ""),
            patient=whose.get("patient", field("patient")).map(patient_id, "ignore").astype("str"),
            study=field("study"),
            **dict.fromkeys(("label", "digest"), ""),
            **dict.fromkeys(("crop", "masks"), pd.Series(dtype="str")),
            **{FRAMES: [header.frames for header in headers], SERIES: field("series")},
            **{POSITION: field("position").astype(float)},
        )
    )
    case = _case_keys(rows, bundle) if bundle.has_cases and listing.empty else rows["image_id"]
    rows = _with_covariates(rows.assign(**{CASE: case}), bundle)
    return one_row_each(rows, bundle.image) if listing.empty else rows.join(listing)


def _whose(table: pd.DataFrame, bundle: Bundle) -> dict[str, pd.Series]:
    """Return the table's `patient` and `site`, as far as it has them."""
    sheet = _as_sheet(table)
    with _advising():
        columns = {
            role: role if role in table else find_role(sheet, role) for role in ("patient", "site")
        }
    # A bare `ID` that never repeats may only count the rows.
    repeated = (name for name in table if word(name) == "id" and table[name].duplicated().any())
    columns["patient"] = columns["patient"] or next(repeated, None)
    found = {role: table[column] for role, column in columns.items() if column}
    if "site" in found:
        if bundle.case and 0 < found["site"].count() < len(table):
            raise DataError(
                f"Some rows have no '{columns['site']}', and two sites may give their patients "
                "the same ids. Fill it in, or leave the column out."
            )
        found["site"] = found["site"].fillna("").map(same_name).astype("str")
    return found


def _case_keys(rows: pd.DataFrame, bundle: Bundle) -> pd.Series:
    try:
        return case_keys(rows, bundle.case)
    except DataError:
        if len(rows) == 1:
            return rows["image_id"]
        raise DataError(
            f"This model gives one answer for each {bundle.case}, and some files have none. Give "
            f"a sheet with the columns file and {bundle.case}, as `sheet` or --sheet."
        ) from None


def _with_covariates(rows: pd.DataFrame, bundle: Bundle) -> pd.DataFrame:
    names = [*bundle.inputs.covariates]
    columns = {word(name.removeprefix("sheet_")) for name in rows}
    if lacking := [name for name in names if word(name) not in columns]:
        raise DataError(
            f"This model also needs {listed(lacking)}. Give a sheet with these columns and each "
            "file's name, as `sheet` or --sheet. A cell may be empty."
        )
    rows = with_covariates(rows, names, rows[CASE])
    check_values(rows, names, bundle.inputs.covariates)
    return rows


def _header(path: Path, bundle: Bundle) -> Header:
    """Read what makes a file part of a case. One that cannot be read is reported in its turn."""
    with suppress(UnusableImage, OSError):
        return read_header(path, bundle.image.frame)
    return _NO_HEADER
