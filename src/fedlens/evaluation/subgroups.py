"""Subgroups from the columns that a label sheet brought along."""

import numpy as np
import pandas as pd

from fedlens.data.manifest_file import ANSWER, DETAILS, MAIN
from fedlens.data.names import folded
from fedlens.errors import ParamsError, suggest

FEWEST_GROUPS = 5
"""A rarer value is not shown: it would say little, and might name a patient."""
RARE, UNKNOWN = "(rare values)", "(not given)"
_MOST_VALUES = 8
# Column names are in lower case, so AccessionNumber is one word here.
_NOT_TRAITS = (
    r"(id|no|nr|num|number|date|name|mrn|dob|case|patient|subject)s?($|[\W_])|accession|birth"
)
_LARGEST_TRAIT = 999


def subgroups(rows: pd.DataFrame, named: tuple[str, ...] | None) -> dict[str, pd.Series]:
    """Give every row its subgroup, for each column."""
    extra = [c for c in rows if c not in (*MAIN, *DETAILS, *ANSWER) and not c.startswith("p_")]
    extra = [column for column in extra if not column[0].isupper()]  # Such as the fold.
    if named is None:
        traits = pd.Series(extra, dtype=str)
        chosen = [c for c in traits[traits.str.count(_NOT_TRAITS) == 0] if _divides(rows[c])]
        # Dealt to simulated clients, the images' real sites are subgroups too.
        if (rows["site"] != rows["client"]).any():
            chosen.append("site")
    else:
        chosen = [_column(name, [*extra, "site", "format"]) for name in named]
    found = {column: _values(rows[column], rows["group"]) for column in chosen}
    return {c: values for c, values in found.items() if named is not None or values.nunique() > 1}


def _column(name: str, known: list[str]) -> str:
    for spelling in (f"sheet_{folded(name)}", folded(name)):
        if spelling in known:
            return spelling
    raise ParamsError(
        f"evaluate.subgroups names '{name}', which is no column. {suggest(name, known)}"
    )


def _numbers(column: pd.Series) -> pd.Series | None:
    numbers = pd.to_numeric(column.astype("str").str.replace(",", "."), errors="coerce")
    numbers = numbers.where(np.isfinite(numbers))
    return numbers if numbers.count() >= 0.9 * column.count() > 0 else None


def measurements(column: pd.Series) -> pd.Series | None:
    """Return a column's numbers, unless they are few enough to be categories."""
    numbers = _numbers(column)
    return numbers if numbers is not None and numbers.nunique() > _MOST_VALUES else None


def _divides(column: pd.Series) -> bool:
    """Larger numbers are mostly ids and dates, whatever their column is called."""
    if (numbers := _numbers(column)) is not None:
        return numbers.abs().max() <= _LARGEST_TRAIT
    return 1 < column.nunique() <= _MOST_VALUES


def _values(column: pd.Series, groups: pd.Series) -> pd.Series:
    numbers, order = measurements(column), []
    if numbers is not None:
        low, high = (
            float(f"{cut:.3g}") for cut in numbers.quantile([1 / 3, 2 / 3], interpolation="lower")
        )
        order = [f"up to {low:g}", f"over {low:g}, up to {high:g}", f"over {high:g}"]
        thirds = (numbers > low).astype(int) + (numbers > high).astype(int)
        column = thirds.map(order.__getitem__).where(numbers.notna())
    column = column.astype("str")
    common = groups.groupby(column).transform("nunique") >= FEWEST_GROUPS
    values = column.where(common, RARE).where(column.notna(), UNKNOWN)
    order = list(dict.fromkeys([*order, *sorted(set(values) - {RARE, UNKNOWN}), RARE, UNKNOWN]))
    return values.astype(pd.CategoricalDtype(order)).cat.remove_unused_categories()
