"""Ids as spreadsheets leave them: rounded, or written on the first of their rows alone."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from fedlens.data.sources.sheets.table import Record, SheetTable
from fedlens.errors import DataError

_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")
_PADDED_WITH_ZEROS = re.compile(r"[1-9]\d{5,}0{6}")


def refuse_rounded(table: SheetTable, columns: Iterable[str]) -> None:
    """Stop if long ids have lost their last digits, since different ones are then equal."""
    for column in columns:
        values = table.values[column]
        rounded = list(filter(_SCIENTIFIC.fullmatch, values))
        if len(padded := list(filter(_PADDED_WITH_ZEROS.fullmatch, values))) > len(values) / 2:
            rounded += padded
        if rounded:
            raise DataError(
                f"In {table.path}, a spreadsheet has rounded the ids in '{column}', such as "
                f"{rounded[0]}, so their last digits are lost. Export the sheet again from its "
                "source, with that column as text."
            )


def is_given_once(table: SheetTable, column: str) -> bool:
    """Say whether each id is written once, and most have blank cells under them."""
    cells = list({record.where: record.cells[column] for record in table.body}.values())
    ids = list(filter(None, cells))
    heads = sum(bool(cell and not below) for cell, below in pairwise(cells))
    return len(set(ids)) == len(ids) and heads > max(1, 0.6 * len(ids)) and bool(cells[0])


def filled_down(table: SheetTable, column: str) -> SheetTable:
    """Give each blank cell of the column the value above it."""
    body, records, above = set(map(id, table.body)), [], ""
    for record in table.records:
        if id(record) in body:
            above = record.cells[column] or above
            records.append(Record(record.where, record.cells | {column: above}))
        else:
            records.append(record)
    return replace(table, records=records)
