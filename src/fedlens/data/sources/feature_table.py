"""A table or an array of features with ids, unpacked once to a file for each row."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
from filelock import FileLock
from pandas.api.types import is_integer_dtype, is_numeric_dtype

from fedlens.data.images import vectors
from fedlens.data.images.formats import without_suffix
from fedlens.data.names import word
from fedlens.data.sources.sheets.cells import read_book
from fedlens.data.sources.sheets.columns import ROLES, find_role, group_columns
from fedlens.data.sources.sheets.table import read_table
from fedlens.errors import DataError, first_line, listed
from fedlens.params.data import Data
from fedlens.params.source import Sheet
from fedlens.progress import log
from fedlens.storage.files import file_digest, staged, writing
from fedlens.storage.locations import data_folder

ROWS, SHEET, FILE_COLUMN, _NOTE = "rows", "sheet.csv", "file", "columns.txt"
# A file's name comes first, since a label sheet is likelier to have that than a row's number.
_IDS = (
    "imageid", "imageids", "file", "files", "filename", "filenames", "image", "path", "paths", "id",
    "ids", "name", "names", "sampleid", "slideid", "caseid", "patientid", "patient",
)  # fmt: skip
# A manifest, as `embed` gives it, says these of its images, and they are no one's covariates.
_OF_IMAGES = ("path", "masks", "crop", "digest", "format", "width", "height", "client", "duplicate")
_NUMBERED = re.compile(r"(.*?)(\d+)")
_LONGEST_ID, _FEW_COLUMNS, _TITLE_ROWS = 200, 4, 50
_FORM = "It needs a column of ids, headed id, and numbered columns such as feature_0 and feature_1."


def unpack(table: Path) -> Path:
    """Return a folder with each row's features under `ROWS`, and its other cells in `SHEET`."""
    if not table.is_file():
        raise DataError(
            f"With model.backbone=features, {table} must be a file: CSV, Excel, Parquet or NumPy's "
            f".npz. {_FORM}"
        )
    folder = data_folder() / "features" / file_digest(table)[:12]
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / ".lock"):
            if not folder.exists():
                with staged(folder) as scratch:
                    _write(table, scratch)
    return folder


def with_unpacked_tables(data: Data) -> Data:
    """Lead each site to its rows' files. Without a sheet, the table's own columns label them."""
    sites = {}
    for name, source in data.sites.items():
        folder = unpack(source.path or Path(name))
        sheet = source.sheet or Sheet(path=source.path)
        if sheet.path == source.path:
            sheet = sheet.model_copy(update={"path": folder / SHEET, "join": FILE_COLUMN})
        else:
            _require_groups_in(sheet, folder / SHEET)
        log.info(f"{name}: {(folder / _NOTE).read_text('utf-8')}")
        sites[name] = source.model_copy(update={"path": folder / ROWS, "sheet": sheet})
    return data.model_copy(update={"sites": sites})


def _require_groups_in(sheet: Sheet, own: Path) -> None:
    """Refuse a label sheet that lacks what the table says of patients, sites or the split."""
    table = read_table(own, lambda words: FILE_COLUMN in words, _FORM)
    groups = group_columns(table, Sheet(path=own))
    grouping = [*filter(None, (find_role(table, role) for role in ROLES)), *groups]
    if not (grouping and sheet.path.is_file()):
        return
    tabs = read_book(sheet.path, sheet.encoding).tabs.values()
    headings = {word(cell) for rows in tabs for row in rows[:_TITLE_ROWS] for cell in row.cells}
    if lacking := [name for name in dict.fromkeys(grouping) if word(name) not in headings]:
        raise DataError(
            f"The table of features has {listed(lacking)}, and {sheet.path} does not. Only the "
            "sheet's columns group and split the rows, so move that there, under the same name."
        )


def vector_files(table: Path) -> list[Path]:
    """List the rows' files, in the order of the table."""
    folder = unpack(table)
    names = pd.read_csv(folder / SHEET, usecols=[FILE_COLUMN], dtype=str)[FILE_COLUMN]
    return [folder / ROWS / name for name in names]


def _write(table: Path, folder: Path) -> None:
    cells, features, source = _read(table)
    by_word = {word(str(column)): column for column in reversed(cells.columns)}
    if (key := next((by_word[name] for name in _IDS if name in by_word), None)) is None:
        raise DataError(f"{table} has no ids. {_FORM}")
    ids = (cells[key] if "patient" in word(key) else cells.pop(key)).astype("str").fillna("")
    if (ids.str.len() > _LONGEST_ID).any():
        raise DataError(f"{table} has ids of more than {_LONGEST_ID} letters. Shorten them.")
    if not 0 < features.shape[1] <= vectors.MOST_FEATURES or not len(ids):
        raise DataError(
            f"{table} has {len(ids):,} rows of {features.shape[1]:,} features. Give at least one "
            f"row, of at most {vectors.MOST_FEATURES:,}."
        )
    if wrong := [*ids[~np.isfinite(features).all(axis=1)]]:
        raise DataError(
            f"{table} has empty cells, text or infinite values among the features of "
            f"{listed(wrong, 3)}. Correct or remove those rows."
        )
    names = ids.map(_file_name)
    if wrong := [*ids[names.str.lower().duplicated(keep=False) | (names == vectors.SUFFIX)]]:
        raise DataError(
            f"{table} has empty or repeated ids: {listed(wrong, 4)}. Give each its own."
        )
    for name, vector in zip(names, features, strict=True):
        (path := folder / ROWS / name).parent.mkdir(parents=True, exist_ok=True)
        vectors.write_vector(path, vector)
    is_manifest = {"digest", "client"} <= {*cells}
    cells = cells.drop(columns=[FILE_COLUMN, *_OF_IMAGES * is_manifest], errors="ignore")
    cells.assign(**{FILE_COLUMN: names}).to_csv(folder / SHEET, index=False)
    (folder / _NOTE).write_text(f"Each row has {features.shape[1]:,} features: {source}.", "utf-8")


def _file_name(identifier: str) -> str:
    """Keep an id's folders and stem, by which a label sheet finds it, within our own folder."""
    path = PurePosixPath(re.sub(r'[<>:"|?*\x00-\x1f]', "_", identifier.strip().replace("\\", "/")))
    parts = (part.lstrip("./") for part in path.parts)
    return without_suffix("/".join(filter(None, parts))) + vectors.SUFFIX


def _read(table: Path) -> tuple[pd.DataFrame, np.ndarray, str]:
    """Return the columns that are no features, the features, and where those were."""
    try:
        if table.suffix.lower() in (".npz", ".npy"):
            return _read_arrays(table)
        if table.suffix.lower() == ".parquet":
            cells = pd.read_parquet(table)
            is_counter = cells.index.name is None and is_integer_dtype(cells.index)
            named = cells.rename_axis(cells.index.name or "id")
            cells = named.reset_index(drop=is_counter or named.index.name in cells).rename(
                columns=str
            )
        else:
            sheet = read_table(table, lambda words: len(_series(words)) > 1, _FORM)
            cells = pd.DataFrame([record.cells for record in sheet.records], columns=sheet.columns)
        lists = [c for c in cells if len(cells) and isinstance(cells[c].iloc[0], np.ndarray)]
        columns, others = _series(cells.columns), cells.drop(columns=lists)
        if long := [name for name in lists if len(cells[name].iloc[0]) > len(columns)]:
            if len(long) > 1:
                raise DataError(
                    f"Each of {listed(long)} could be the features of {table}. Keep one."
                )
            return others, np.stack(cells[long[0]]).astype(np.float32), f"the lists in {long[0]}"
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {table} ({first_line(error)}). Save it again.") from error
    if not columns:
        raise DataError(f"{table} has no features. {_FORM}")
    others = others.drop(columns=columns)
    measures = [name for name in others if (_numbers(others[name]) % 1 > 0).mean() > 0.5]
    if len(measures) >= len(columns) or len(_series(measures)) >= _FEW_COLUMNS:
        raise DataError(
            f"{table} has {len(columns):,} numbered columns from {columns[0]} on, and more that "
            f"could be features: {listed(measures, 3)}. Head all features feature_0, feature_1 and "
            "so on, and move other measurements to a label sheet."
        )
    features = cells[columns].apply(_numbers).to_numpy(np.float32)
    return others, features, f"the columns {columns[0]} to {columns[-1]}"


def _read_arrays(table: Path) -> tuple[pd.DataFrame, np.ndarray, str]:
    remedy = "Save them as numpy.savez(file, ids=numpy.array(ids, str), features=features)."
    if table.suffix.lower() == ".npy":
        raise DataError(f"{table} has no ids for its features. {remedy}")
    try:
        with np.load(table, allow_pickle=False) as archive:
            arrays = dict(archive)
    except ValueError as error:
        raise DataError(f"{table} holds Python objects, or is damaged. {remedy}") from error
    matrices = [array for array in arrays.values() if array.ndim == 2 and array.dtype.kind == "f"]
    columns = {name: array for name, array in arrays.items() if array.ndim == 1}
    if len(matrices) != 1 or {len(one) for one in columns.values()} != {len(matrices[0])}:
        raise DataError(f"{table} needs one matrix of features, and an id for each row. {remedy}")
    texts = {name: np.char.decode(one) for name, one in columns.items() if one.dtype.kind == "S"}
    return pd.DataFrame(columns | texts), matrices[0].astype(np.float32), "the array's matrix"


def _series(columns: Iterable[str]) -> list[str]:
    """Return the most columns whose names differ in a number alone, in the order of that."""
    by_prefix = defaultdict(list)
    for column in columns:
        if match := _NUMBERED.fullmatch(column):
            by_prefix[word(match[1])].append((int(match[2]), column))
    return [
        column
        for _, column in sorted(max(by_prefix.values(), key=lambda own: len(own), default=[]))
    ]


def _numbers(cells: pd.Series) -> pd.Series:
    if not is_numeric_dtype(cells):
        cells = pd.to_numeric(cells.astype("str").str.replace(",", "."), errors="coerce")
    return cells.astype(float)
