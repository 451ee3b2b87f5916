"""A CSV, TSV, XLSX or XLS file as rows of tidy text. The format is told by the content."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from fedlens.data.names import tidy
from fedlens.errors import DataError

MAX_BYTES = 100 * 2**20
MAX_UNPACKED_BYTES = 4 * MAX_BYTES
MAX_CELLS = 20_000_000
_SEPARATORS = (",", ";", "\t", "|")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SCIENTIFIC = re.compile(r"-?\d(?:\.(\d{1,14}))?[eE]([+-]\d\d)")
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d+):[A-Z]+(\d+)""")


class Row(NamedTuple):
    number: int
    cells: list[str]


class Book(NamedTuple):
    tabs: dict[str, list[Row]]
    """Each visible worksheet's rows that are not blank. A text file is one, without a name."""
    encoding: str | None = None
    """Of a text file."""


def read_book(path: Path, encoding: str | None = None) -> Book:
    try:
        _require_at_most(path, path.stat().st_size, MAX_BYTES)
        content = path.read_bytes()
        if content.startswith(b"PK\3\4"):
            return Book(_read_xlsx(path, content))
        if content.startswith(b"\xd0\xcf\x11\xe0"):
            return Book(_read_xls(path, content))
        text, encoding = _decoded(path, content, encoding)
        return Book({"": _read_text(path, text.removeprefix("\ufeff"))}, encoding)
    except DataError:
        raise
    except Exception as error:  # Each library fails in its own way on a damaged file.
        raise DataError(
            f"Cannot read the sheet {path}: {getattr(error, 'strerror', None) or error}. Save it "
            "again as CSV (UTF-8) or XLSX, without a password."
        ) from error


def require_cells(path: Path, count: int) -> None:
    _require_at_most(path, count, MAX_CELLS)


def _require_at_most(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"{path} is too large for a label sheet: the limits are {MAX_BYTES // 2**20} MB, "
            f"{MAX_UNPACKED_BYTES // 2**20} MB unpacked and {MAX_CELLS:,} cells. Keep only the "
            "rows and columns that you need."
        )


def _decoded(path: Path, content: bytes, encoding: str | None) -> tuple[str, str]:
    if encoding:
        return content.decode(encoding), encoding
    if (best := from_bytes(content, cp_isolation=_ENCODINGS).best()) is None:
        raise DataError(
            f"{path} is not text that fedlens knows. Save it as UTF-8, or set sheet.encoding."
        )
    return str(best), best.encoding


def _read_text(path: Path, text: str) -> list[Row]:
    def parse(separator: str, source: str) -> Iterable[list[str]]:
        return csv.reader(
            io.StringIO(source, newline=""), delimiter=separator, skipinitialspace=True
        )

    def regularity(separator: str) -> tuple[int, int]:
        rows = itertools.islice(parse(separator, text[:100_000]), 200)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    separator = max(_SEPARATORS, key=regularity)
    require_cells(path, text.count(separator) + max(map(text.count, "\r\n")))
    # A quote that never closes would swallow all later rows without a word.
    sentinel = "\0end"
    rows = list(parse(separator, f"{text}\n{sentinel}"))
    if rows.pop() != [sentinel]:
        raise DataError(f"{path}, row {len(rows) + 1} opens a quote that never closes. Correct it.")
    return _rows(path, rows, str)


def _read_xlsx(path: Path, content: bytes) -> dict[str, list[Row]]:
    import openpyxl

    tabs = {}
    # The warnings are about styles and validation.
    with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings(action="ignore"):
        unpacked = sum(entry.file_size for entry in archive.infolist())
        _require_at_most(path, unpacked, MAX_UNPACKED_BYTES)
        parts = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        require_cells(path, sum(archive.read(name).count(b"</c>") for name in parts))
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for tab in book.worksheets:
            if tab.sheet_state == "visible":
                tab.reset_dimensions()  # Some programs write wrong ones.
                rows = _rows(path, tab.iter_rows(), _as_shown)
                # openpyxl gives merged cells only by making an object for each, without a limit.
                merged = _merged_ranges(archive.read(tab._worksheet_path))
                tabs[tab.title] = _unmerged(path, rows, merged)
    return tabs


def _merged_ranges(worksheet: bytes) -> Iterator[tuple[int, int, int]]:
    from openpyxl.utils import column_index_from_string

    for column, first, last in _MERGED.findall(worksheet):
        yield column_index_from_string(column.decode()) - 1, int(first), int(last)


def _unmerged(path: Path, rows: list[Row], merged: Iterable[tuple[int, int, int]]) -> list[Row]:
    """Repeat each merged cell, given as its column and its first and last row, in those rows."""
    position, count = {row.number: at for at, row in enumerate(rows)}, 0
    for column, first, last in merged:
        if first in position and column < len(top := rows[position[first]].cells):
            end = bisect_right(rows, last, key=lambda row: row.number)
            require_cells(path, count := count + (end - position[first] - 1) * (column + 1))
            for _, cells in rows[position[first] + 1 : end]:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = top[column]
    return rows


def _as_shown(cell: Any) -> Any:
    """Return a cell as the spreadsheet shows it.

    A format such as 0000 is how people keep an id's leading zeros.
    """
    if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _read_xls(path: Path, content: bytes) -> dict[str, list[Row]]:
    import xlrd

    book = xlrd.open_workbook(
        file_contents=content, logfile=io.StringIO(), ragged_rows=True, formatting_info=True
    )

    def value(cell: Any) -> Any:
        if cell.ctype == xlrd.XL_CELL_DATE:
            return xlrd.xldate_as_datetime(cell.value, book.datemode)
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return bool(cell.value)
        return None if cell.ctype == xlrd.XL_CELL_ERROR else cell.value

    tabs = {}
    for tab in (tab for tab in book.sheets() if not tab.visibility):
        merged = ((left, top + 1, bottom) for top, bottom, left, _ in tab.merged_cells)
        tabs[tab.name] = _unmerged(path, _rows(path, tab.get_rows(), value), merged)
    return tabs


def _rows(path: Path, raw: Iterable[Sequence[Any]], value_of: Callable[[Any], Any]) -> list[Row]:
    # Counted before any is read, which takes far longer.
    counted, count = [], 0
    for values in raw:
        counted.append(values)
        require_cells(path, count := count + len(values) + 1)
    rows = (Row(n, [_text(value_of(cell)) for cell in row]) for n, row in enumerate(counted, 1))
    return [row for row in rows if any(row.cells)]


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    text = "" if value is None else str(value).rstrip("\0").strip()
    if number := _SCIENTIFIC.fullmatch(text):
        # 1.2E+01 is 12. In 1.2E+09 a spreadsheet may have dropped digits, and 1E-02 may be an id.
        is_exact = not float(text) or ("+" in text and int(number[2]) <= len(number[1] or ""))
        return _text(float(text)) if is_exact else text
    if text.isascii() and not text.startswith("="):
        return text
    # ="007" is how exports keep an id's leading zeros from a spreadsheet.
    return re.sub(r'^="(.*)"$', r"\1", text) if tidy(text) else ""
