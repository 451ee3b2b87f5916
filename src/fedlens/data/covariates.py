"""Clinical variables: which columns of the manifest they are, and their encoding."""

import json
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from fedlens.data.encoding import (
    FARTHEST,
    FEWEST_GROUPS,
    ColumnSummary,
    agreed_encoding,
    category_of,
    encoded,
    numbers_in,
    plain_cells,
    refuse_strays,
)
from fedlens.data.manifest_file import sheet_column
from fedlens.data.names import word
from fedlens.errors import DataError, listed
from fedlens.params.data import Data
from fedlens.params.target import Encoding
from fedlens.progress import log
from fedlens.storage.columns import COVARIATES
from fedlens.targets.kinds import LABEL


def with_covariates(rows: pd.DataFrame, names: Sequence[str], case: pd.Series) -> pd.DataFrame:
    """Note each row's covariates. A case has the first value that any of its images has."""
    if not names:
        return rows
    columns = {name: sheet_column(rows, name, "data.covariates") for name in names}
    cells = pd.DataFrame({name: plain_cells(rows[one], name) for name, one in columns.items()})
    cells = cells.groupby(case).transform("first")
    return _with_cells(rows, cells)


def covariate_cells(rows: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return a column for each covariate, with NaN where it is missing."""
    cells = map(json.loads, rows[COVARIATES]) if names else ()
    return pd.DataFrame(cells, rows.index, list(names), "str")


def without_rare_categories(rows: pd.DataFrame, data: Data, least: int) -> pd.DataFrame:
    """Blank what too few of a real site's training groups share, since a head would show them."""
    cells, is_training = covariate_cells(rows, data.covariates), rows["split"] == "train"
    for name, encoding in encodings_of(data.covariates, data.encoding).items():
        if encoding.categories:
            kinds = cells[name].map(partial(category_of, encoding=encoding), "ignore")
            hidden = None
        else:  # That a number is missing has a column too.
            kinds, hidden = cells[name].isna().astype(float).replace(0, np.nan), str(encoding.mean)
        alike = rows["group"].where(is_training).groupby(kinds).transform("nunique")
        cells[name] = cells[name].mask(is_training & (alike < least), hidden)
    return _with_cells(rows, cells) if data.covariates else rows


def summaries(
    rows: pd.DataFrame, data: Data, is_private: bool, least: int
) -> dict[str, ColumnSummary]:
    """Sum up the columns of one site that `data.encoding` lacks.

    Under DP no training patient has a part in them. Otherwise no test patient has.
    """
    rows = rows[rows["split"].isin(("val", "test") if is_private else ("train", "val"))]
    return {
        word(name): ColumnSummary.of(cells, rows["group"], name, least)
        for name, cells in _not_yet_encoded(rows, data).items()
    }


def _not_yet_encoded(rows: pd.DataFrame, data: Data) -> dict[str, pd.Series]:
    cells, known = covariate_cells(rows, data.covariates), set(map(word, data.encoding))
    if data.target.kind == "number":
        cells[LABEL] = rows["label"].astype("str")
    return {name: cells[name] for name in cells if word(name) not in known}


def check_columns(rows: pd.DataFrame, data: Data) -> None:
    """Refuse stray numbers, and say which site has no value of a covariate."""
    for name, cells in _not_yet_encoded(rows, data).items():
        refuse_strays(numbers_in(cells), name)
    for name, counts in (
        covariate_cells(rows, data.covariates).groupby(rows["site"]).count().items()
    ):
        if without := counts.index[counts == 0].tolist():
            log.warning(
                f"'{name}' is missing in every row of {listed(without)}. Check its heading."
            )


def agreed(data: Data, by_site: Mapping[str, Mapping[str, ColumnSummary]]) -> dict[str, Encoding]:
    """Complete `data.encoding` from the sites' summaries."""
    names = dict.fromkeys(name for of_site in by_site.values() for name in of_site)
    return data.encoding | {
        name: agreed_encoding(name, {site: of_site[name] for site, of_site in by_site.items()})
        for name in names
    }


def with_encoding(data: Data, manifest: pd.DataFrame, is_private: bool) -> Data:
    """Complete `data.encoding` as real sites would, and check each value against it."""
    if not (data.covariates or data.target.kind == "number"):
        return data
    sites = manifest.groupby("site", sort=False)
    by_site = {site: summaries(rows, data, is_private, FEWEST_GROUPS) for site, rows in sites}
    encoding = agreed(data, by_site)
    check_values(
        manifest, data.covariates, {k: v for k, v in encoding.items() if k not in data.encoding}
    )
    return data.model_copy(update={"encoding": encoding})


def encodings_of(names: Sequence[str], encoding: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """Return the encoding of each covariate, in order, as far as it has one."""
    by_word = {word(name): one for name, one in encoding.items()}
    return {name: by_word[word(name)] for name in names if word(name) in by_word}


def check_values(rows: pd.DataFrame, names: Sequence[str], known: Mapping[str, Encoding]) -> None:
    """Refuse words among numbers, and say which values count as others."""
    cells = covariate_cells(rows, names)
    for name, encoding in encodings_of(names, known).items():
        values = cells[name].dropna().unique().tolist()
        is_far = np.abs(encoded(values, name, encoding)[:, 0]) >= FARTHEST
        if far := [value for value, is_so in zip(values, is_far, strict=True) if is_so]:
            log.warning(
                f"In '{name}', {listed(far, 5)} lie(s) over {FARTHEST:g} deviations from the mean, "
                "and count(s) as lying there. Leave a cell empty if its value is unknown."
            )
        if others := [
            v for v in values if encoding.categories and category_of(v, encoding) is None
        ]:
            log.warning(
                f"In '{name}', {listed(others)} count(s) as missing, being rare or new. Its "
                f"categories are {listed(encoding.categories, 20)}."
            )


def require_other_than_label(data: Data) -> None:
    sheets = (source.sheet.label for source in data.sites.values() if source.sheet)
    named = [name for one in sheets for name in ([one] if isinstance(one, str) else one or ())]
    labels = {LABEL, *map(word, data.target.columns or named)}
    if same := [name for name in data.covariates if word(name) in labels]:
        raise DataError(f"'{same[0]}' is what is predicted. Take it out of data.covariates.")


def _with_cells(rows: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    lists = cells.astype(object).where(cells.notna(), None).to_numpy().tolist()
    return rows.assign(**{COVARIATES: pd.Series(map(json.dumps, lists), rows.index, "str")})
