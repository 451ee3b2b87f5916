"""The manifest's columns, and its form as a CSV file that people can correct."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd

from fedlens.data.groups import STRATUM
from fedlens.data.names import distinct_names, folded, split_name, word
from fedlens.data.sources.sheets.table import Record, read_columns
from fedlens.data.splits import RANKED_SPLITS
from fedlens.errors import DataError, suggest
from fedlens.storage.columns import MASK_LABELS
from fedlens.storage.csv_files import unescaped, write_csv
from fedlens.targets.findings import LABEL_OF

FORMAT_VERSION = 1
MAIN = ("image_id", "path", "site", "label", "patient", "group", "split", "client")
ANSWER = ("prediction", "model")
"""What predictions add to a manifest, so a sheet's columns of these names get others."""
DETAILS = ("masks", "crop", "digest", "format", "width", "height")
TARGET = "format_target"
"""In the export of a study of masks, it says so, since its labels are no classes."""
DERIVED = ("digest", "format", "width", "height", "format_version", TARGET)
"""Read from the files again, whatever a manifest says."""
FRAMES, SERIES, POSITION = "Frames", "Series", "Position"
"""What a file says of itself, until the cases are settled."""
VIDEO = "Video"
WORKING = (
    "given", "blank", "study", "fold", "duplicate", "together", FRAMES, SERIES, POSITION, VIDEO,
)  # fmt: skip
"""Columns that only the preparation needs."""


def manifest_names(columns: Collection[str]) -> dict[str, str]:
    """Give a sheet's columns names that none of ours can have."""
    ours = (*MAIN, *DETAILS, *WORKING, *ANSWER, "format_version")
    return {
        old: f"sheet_{new}" if new in ours or new.startswith("p_") else new
        for old, new in distinct_names(columns).items()
    }


def further_columns(rows: pd.DataFrame) -> list[str]:
    """Return those that a label sheet has brought along."""
    ours = (*MAIN, *DETAILS, *ANSWER, *WORKING)
    return [column for column in rows if column not in ours and not column[0].isupper()]


def sheet_column(rows: pd.DataFrame, name: str, key: str) -> str:
    """Return the column of these rows that a sheet has under this name. `key` is to blame."""
    columns = further_columns(rows)
    for spelling in (f"sheet{word(name)}", word(name)):
        if alike := [column for column in columns if word(column) == spelling]:
            return folded(name) if folded(name) in alike else alike[0]
    names = [column.removeprefix("sheet_") for column in columns]
    remedy = suggest(folded(name), names) if names else "Give a label sheet that has it."
    raise DataError(f"{key} names '{name}', which is no further column of the sheet. {remedy}")


def write_manifest(manifest: pd.DataFrame, path: Path) -> None:
    if path.exists():
        raise DataError(
            f"{path} exists, and may hold corrections. Name another file, or remove it."
        )
    derived = manifest.filter(regex=f"^([A-Z]|{LABEL_OF})" if STRATUM in manifest else "^[A-Z]")
    about = {"format_version": FORMAT_VERSION} | (
        {TARGET: "mask"} if MASK_LABELS in manifest else {}
    )
    write_csv(manifest.drop(columns=derived.columns).assign(**about), path)


def read_manifest(path: Path, required: Sequence[str]) -> list[Record]:
    records = []
    keys: dict[str, str] = {}
    for record in read_columns(path, required).records:
        keys = keys or distinct_names(record.cells)
        cells = {keys[key]: unescaped(cell) for key, cell in record.cells.items()}
        version = re.match(r"\d+", cells.get("format_version", ""))
        if version and int(version[0]) > FORMAT_VERSION:
            raise DataError(f"{path} was written by a newer fedlens. Upgrade fedlens.")
        if split := folded(cells.get("split", "")):
            cells["split"] = split_name(split) or split
            if cells["split"] not in RANKED_SPLITS:
                raise DataError(
                    f"{record.where}: '{split}' is no split. Use one of "
                    f"{', '.join(RANKED_SPLITS)}, or leave it empty to have it drawn."
                )
        records.append(Record(record.where, cells))
    return records
