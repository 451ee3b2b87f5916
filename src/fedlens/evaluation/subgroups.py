"""Subgroups from the columns that a label sheet brought along."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from fedlens.data.encoding import is_not_given, with_synonyms_joined
from fedlens.data.groups import STRATUM
from fedlens.data.manifest_file import ANSWER, DETAILS, MAIN
from fedlens.data.names import folded, same_name
from fedlens.errors import ParamsError, suggest
from fedlens.params.evaluate import Evaluate
from fedlens.storage.columns import MASK_LABELS
from fedlens.targets.masks import is_measure

FEWEST_GROUPS = 5
"""A rarer value is not shown: it would say little, and might name a patient."""
RARE, UNKNOWN = "(rare values)", "(not given)"
_MOST_VALUES = 8
# Column names are in lower case, so AccessionNumber is one word here.
_NOT_TRAITS = (
    r"(id|no|nr|num|number|date|name|mrn|dob|case|patient|subject)s?($|[\W_])|accession|birth"
)
_WHOSE = r"(case|patient|subject)[\W_]+(?=age|sex|gender|race|ethnic)"
_LARGEST_TRAIT = 999
_OF_FINDINGS = "(label|prediction)_"


def subgroups(rows: pd.DataFrame, settings: Evaluate) -> dict[str, pd.Series]:
    """Give every row its subgroup, for each column."""
    extra = [c for c in rows if c not in (*MAIN, *DETAILS, *ANSWER) and not c.startswith("p_")]
    extra = [column for column in extra if not column[0].isupper()]  # Such as the fold.
    extra = [column for column in extra if not (MASK_LABELS in rows and is_measure(column))]
    extra = [
        c
        for c in extra
        if not re.match(_OF_FINDINGS, c) or not {STRATUM, f"p_{c.partition('_')[2]}"} & {*rows}
    ]
    rows = rows.assign(**{column: _spelt_alike(rows[column]) for column in extra})
    bands = {_column(name, extra, "bands"): edges for name, edges in settings.bands.items()}
    if (named := settings.subgroups) is None:
        traits = (c for c in extra if not re.search(_NOT_TRAITS, re.sub(_WHOSE, "", c)))
        chosen = [column for column in traits if _divides(rows[column])]
        # Dealt to simulated clients, the images' real sites are subgroups too.
        if (rows["site"] != rows["client"]).any():
            chosen.append("site")
    else:
        chosen = [_column(name, [*extra, "site", "format"], "subgroups") for name in named]
    found = {c: _values(rows[c], rows["group"], bands.get(c)) for c in [*chosen, *bands]}
    return {c: v for c, v in found.items() if named is not None or c in bands or v.nunique() > 1}


def _spelt_alike(column: pd.Series) -> pd.Series:
    """Give what means the same its commonest spelling, or a site's habit would be a subgroup."""
    if column.dtype.kind in "iuf":
        return column
    text = column.astype("str")
    plain = text.map(same_name, "ignore").astype("str").fillna("")
    meanings = with_synonyms_joined(plain.mask(is_not_given(plain)))
    counts = Counter(zip(meanings.dropna(), text[meanings.notna()], strict=True))
    return meanings.map(dict(pair for pair, _ in reversed(counts.most_common()))).astype("str")


def _column(name: str, known: list[str], key: str) -> str:
    for spelling in (f"sheet_{folded(name)}", folded(name)):
        if spelling in known:
            return spelling
    raise ParamsError(f"evaluate.{key} names '{name}', which is no column. {suggest(name, known)}")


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
    is_listing = column.astype("str").str.startswith("[").any()  # The labels, once more.
    return 1 < column.nunique() <= _MOST_VALUES and not is_listing


def _values(column: pd.Series, groups: pd.Series, edges: Sequence[float] | None) -> pd.Series:
    numbers, order = measurements(column), []
    if edges:
        if (numbers := _numbers(column)) is None:
            raise ParamsError(
                f"evaluate.bands cuts numbers, and '{column.name}' has words. Leave it out."
            )
        first, *_ = ends = sorted(set(edges))
        between = (f"{low:g} to under {high:g}" for low, high in pairwise(ends))
        order = [f"under {first:g}", *between, f"{ends[-1]:g} and over"]
        column = pd.cut(numbers, [-np.inf, *ends, np.inf], right=False, labels=order)
    elif numbers is not None:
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
