"""CSV files in which users' text stays text."""

import re
from pathlib import Path

import pandas as pd

from fedlens.errors import StorageError
from fedlens.storage.files import staged

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_csv(rows: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    try:
        with staged(path) as scratch:
            # The byte-order mark makes Excel read it as UTF-8.
            table = rows.astype(object).apply(
                lambda column: pd.Series(map(inert, column), dtype=object)
            )
            table.rename(columns=inert).to_csv(scratch, index=False, encoding="utf-8-sig")
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Name another file.") from error


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
