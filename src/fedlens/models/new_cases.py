"""From files, and a sheet about them, to the cases that a stored model is to predict."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from fedlens.data.cases import CASE, case_keys, one_row_each
from fedlens.data.covariates import check_values, with_covariates
from fedlens.data.images.decode import Header, read_header
from fedlens.data.images.formats import UnusableImage
from fedlens.data.manifest_file import FRAMES, POSITION, SERIES
from fedlens.data.names import distinct_names, word
from fedlens.data.sources.sheets.columns import NAMES
from fedlens.data.sources.sheets.matching import FileMatcher
from fedlens.data.sources.sheets.table import read_columns
from fedlens.errors import DataError, listed
from fedlens.models.bundle import Bundle
from fedlens.storage.columns import IMAGES

SheetLike: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def described(paths: Sequence[Path], sheet: SheetLike | None, bundle: Bundle) -> pd.DataFrame:
    """Return each file's `path`, with its row of the sheet."""
    files = pd.DataFrame({"path": pd.Series(map(str, paths), dtype=object)})
    if sheet is None:
        return files
    table = sheet if isinstance(sheet, pd.DataFrame) else _read(Path(sheet), bundle)
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    row_of = max(
        (_rows_by_file(paths, root, table[column]) for column in table), key=len, default={}
    )
    if lacking := [path.name for path in paths if path.absolute() not in row_of]:
        raise DataError(
            f"{len(lacking):,} file(s) have no row of their own in the sheet: "
            f"{listed(lacking, 3)}. Give it a column with each file's name, and one row for each."
        )
    rows = table.iloc[[row_of[path.absolute()] for path in paths]].reset_index(drop=True)
    return rows.drop(columns=[name for name in rows if word(str(name)) == "path"]).join(files)


def _read(sheet: Path, bundle: Bundle) -> pd.DataFrame:
    records = read_columns(sheet, [*bundle.inputs.covariates]).records
    return pd.DataFrame(record.cells for record in records)


def _rows_by_file(paths: Sequence[Path], root: Path, column: pd.Series) -> dict[Path, int]:
    keys = column.astype("str").fillna("").tolist()
    find = FileMatcher([path.absolute() for path in paths], root, keys)
    pairs = [(files[0], at) for at, key in enumerate(keys) if key and len(files := find(key)) == 1]
    rows = Counter(file for file, _ in pairs)
    return {file: at for file, at in pairs if rows[file] == 1}


def cases_of(table: pd.DataFrame, bundle: Bundle) -> pd.DataFrame:
    """Return a row for each case, as a manifest has it. `table` has a `path` for each file."""
    if "path" not in table:
        raise DataError("The table has no 'path' column. Add one that names the images.")
    if bundle.reads_one_image:
        return pd.DataFrame(
            {"path": [*map(os.fspath, table["path"])], "digest": "", "crop": ""}, dtype=object
        )
    listing = table.filter([IMAGES]).reset_index(drop=True)  # Of a manifest's cases.
    rows = table.reset_index(drop=True).astype("str").replace("", None)
    rows = rows.drop(columns=listing.columns).rename(columns=distinct_names([*map(str, rows)]))
    headers = [_header(Path(path), bundle) for path in rows["path"]]

    def field(name: str) -> pd.Series:
        return pd.Series([header.fields.get(name) for header in headers], dtype="str")

    ids = next((name for name in rows if word(name) in (*NAMES["patient"], "id")), None)
    rows = rows.assign(
        image_id=rows.index.astype("str"),
        site=rows.get("site", ""),
        patient=rows[ids] if ids else field("patient"),
        study=field("study"),
        **dict.fromkeys(("label", "digest"), ""),
        **dict.fromkeys(("crop", "masks"), pd.Series(dtype="str")),
        **{FRAMES: [header.frames for header in headers], SERIES: field("series")},
        **{POSITION: field("position").astype(float)},
    )
    case = _case_keys(rows, bundle) if bundle.has_cases and listing.empty else rows["image_id"]
    rows = _with_covariates(rows.assign(**{CASE: case}), bundle)
    return one_row_each(rows, bundle.image) if listing.empty else rows.join(listing)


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
        if bundle.has_cases:
            return read_header(path, bundle.image.frame)
    return Header("", {}, (0, 0))
