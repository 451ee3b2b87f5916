"""From a sheet's cells to numbers, in a way that all sites share.

Each site sums a column up in a few coarse figures, and `data.encoding` is made from those.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fedlens.data.names import is_missing, same_name
from fedlens.errors import DataError, listed
from fedlens.params.target import MOST_CATEGORIES, Encoding
from fedlens.storage.records import Record

FEWEST_GROUPS = 5
"""Behind a mean or a category. A rarer category could name a patient."""
FARTHEST = 5.0
"""In deviations. A covariate beyond it counts as lying there."""
_NOT_GIVEN = ("unknown", "missing", "not known", "not recorded", "not available", "nd")
_SEXES = dict.fromkeys(("f", "female", "woman", "w"), "female") | dict.fromkeys(
    ("m", "male", "man"), "male"
)
_MARKS = dict.fromkeys(("yes", "y", "true"), "1") | dict.fromkeys(("no", "n", "false"), "0")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_MOSTLY = 0.8
_CODE = r"-?9{2,}|-[19]|8{3,}"
# How many times as far out as all other values a usual code lies, and any other stray value.
_CODE_FROM, _STRAY_FROM, _FEWEST_VALUES = 1.5, 10, 9


def is_not_given(text: pd.Series) -> pd.Series:
    """Mark the missing cells among those that `same_name` has spelt."""
    return text.map(is_missing).astype(bool) | text.isin(_NOT_GIVEN)


def with_synonyms_joined(cells: pd.Series) -> pd.Series:
    """Make `f` and `female` one, and `yes` and `true`, in a column of such words."""
    for synonyms in (_SEXES, _MARKS):
        if cells.isin(synonyms).sum() >= _MOSTLY * cells.count():
            cells = cells.replace(synonyms)
    return cells


def plain_cells(column: pd.Series, name: str) -> pd.Series:
    """Spell each cell one way, with NaN for a missing one, and a point in each number."""
    text = column.astype("str").fillna("").map(same_name).astype("str")
    text = text.mask(is_not_given(text))
    text = text.str.replace("\u2212", "-")
    with_comma = text[text.str.fullmatch(r"[-+]?\d+,\d+", na=False)]
    _refuse_marks_for_thousands(text, name)
    text = text.mask(text.index.isin(with_comma.index), text.str.replace(",", "."))
    return text.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)


def _refuse_marks_for_thousands(text: pd.Series, name: str) -> None:
    """Stop where 1,234 may be a thousand, as may 1.234 among whole numbers such as 950."""
    whole = text[text.str.fullmatch(r"\d+", na=False)].astype(float)
    for mark in ",.":
        marked = text[text.str.fullmatch(rf"[-+]?\d+[{mark}]\d+", na=False)]
        could_be = len(marked) and marked.str.fullmatch(r"[-+]?[1-9]\d{0,2}.\d{3}").all()
        if could_be and (mark == "," or whole.median() > 10 * marked.astype(float).median()):
            raise DataError(
                f"In '{name}', the mark in {marked.iloc[0]} may be for thousands or decimals. "
                "Write numbers without a mark for thousands, and with a decimal point."
            )


def numbers_in(cells: pd.Series) -> pd.Series:
    """Return the numbers among `plain_cells`, and NaN for the rest."""
    numbers = pd.to_numeric(cells.where(cells.str.fullmatch(_NUMBER, na=False))).astype(float)
    return numbers.where(np.isfinite(numbers))


def require_numbers(cells: pd.Series, name: str) -> pd.Series:
    if len(others := cells[(numbers := numbers_in(cells)).isna()].dropna()):
        raise DataError(
            f"'{name}' is a column of numbers, and has {listed(others.unique().tolist(), 5)} too. "
            "Write each as a plain number, or leave its cell empty."
        )
    return numbers


def refuse_strays(numbers: pd.Series, name: str) -> None:
    """Stop at a few values far beyond all others, such as an age of 999, which would rule a fit."""
    values = pd.Series(numbers.dropna().unique())
    if len(values) < _FEWEST_VALUES:
        return
    distances = (values - numbers.median()).abs().sort_values(ascending=False)
    for count in (1, 2, 3):
        strays, rest = values[distances.index[:count]], values[distances.index[count:]]
        shown = [f"{value:.12g}" for value in strays]
        times = _CODE_FROM if all(re.fullmatch(_CODE, text) for text in shown) else _STRAY_FROM
        if distances.iloc[count - 1] > times * distances.iloc[count]:
            stated = f"{{mean: {rest.mean():.3g}, deviation: {rest.std():.2g}}}"
            raise DataError(
                f"'{name}' has {listed(shown)}, and otherwise {rest.min():g} to {rest.max():g}. If "
                "that is a slip or a code for unknown, correct it or leave the cell empty. If it "
                f"is true, set data.encoding.{name} to {stated}."
            )


class ColumnSummary(Record):
    """What one site says of a column. It is empty where too few groups have a value."""

    groups: int = 0
    mean: float | None = None
    deviation: float = 0
    categories: tuple[str, ...] = ()

    @classmethod
    def of(cls, cells: pd.Series, groups: pd.Series, name: str, least: int) -> "ColumnSummary":
        groups, cells = groups[cells.notna()], cells.dropna()
        if (count := groups.nunique()) < least:
            return cls()
        if numbers_in(cells := with_synonyms_joined(cells)).notna().mean() < _MOSTLY:
            sizes = groups.groupby(cells).nunique()
            return cls(groups=count, categories=tuple(sizes.index[sizes >= least]))
        numbers = require_numbers(cells, name).groupby(groups).mean()
        mean, deviation = _rounded(numbers.mean(), numbers.std(ddof=0))
        return cls(groups=count, mean=mean, deviation=deviation)


def _rounded(mean: float, deviation: float) -> tuple[float, float]:
    """Keep two digits of the deviation, and the same places of the mean."""
    places = 1 - math.floor(math.log10(deviation or abs(mean) or 1))
    return round(float(mean), places), round(float(deviation), places)


def agreed_encoding(name: str, by_site: Mapping[str, ColumnSummary]) -> Encoding:
    numeric = {site: one for site, one in by_site.items() if one.mean is not None}
    worded = [site for site, one in by_site.items() if one.groups and site not in numeric]
    remedy = f"or state data.encoding.{name}"
    if numeric and worded:
        raise DataError(
            f"'{name}' holds numbers at {listed(list(numeric))}, and words at {listed(worded)}. "
            f"Write it one way, {remedy}."
        )
    if numeric:
        sizes, means, deviations = np.array(
            [(one.groups, one.mean, one.deviation) for one in numeric.values()], float
        ).T
        mean = np.average(means, weights=sizes)
        variance = np.average(deviations**2 + (means - mean) ** 2, weights=sizes)
        mean, deviation = _rounded(mean, variance**0.5)
        return Encoding(mean=mean, deviation=deviation or 1)
    categories = sorted({value for one in by_site.values() for value in one.categories})
    if not 0 < len(categories) <= MOST_CATEGORIES:
        raise DataError(
            f"'{name}' has {len(categories)} values that enough patients of a site share, and "
            f"needs 1 to {MOST_CATEGORIES}. Fill it in, join its values, leave it out, {remedy}."
        )
    return Encoding(categories=tuple(categories))


def encoded_width(encoding: Encoding) -> int:
    return len(encoding.categories) or 2


def category_of(cell: str | None, encoding: Encoding) -> int | None:
    """Return the place of one of `plain_cells` among the categories."""
    if cell is None:
        return None
    names = [*map(same_name, encoding.categories)]
    meant = [(_SEXES | _MARKS).get(name, name) for name in (cell, *names)]
    if cell in names:
        return names.index(cell)
    return meant[1:].index(meant[0]) if meant[0] in meant[1:] else None


def encoded(cells: Sequence[str | None], name: str, encoding: Encoding) -> np.ndarray:
    """Give a category a 1 in its column, and a number its deviations and whether it is missing."""
    values = np.zeros((len(cells), encoded_width(encoding)), np.float32)
    for row, cell in zip(values, cells, strict=True):
        if encoding.mean is None or encoding.deviation is None:
            if (place := category_of(cell, encoding)) is not None:
                row[place] = 1
        elif cell is None:
            row[1] = 1
        else:
            number = number_of(cell, name)
            row[0] = np.clip((number - encoding.mean) / encoding.deviation, -FARTHEST, FARTHEST)
    return values


def number_of(cell: str, name: str) -> float:
    if re.fullmatch(_NUMBER, plain := _MARKS.get(cell, cell)) and math.isfinite(float(plain)):
        return float(plain)
    raise DataError(f"'{name}' must be a number, and is '{cell}'. Correct it, or leave it empty.")
