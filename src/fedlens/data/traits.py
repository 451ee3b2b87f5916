"""Patients' traits, such as age and sex, spelt alike at sites that never compare their sheets."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from fedlens.data.encoding import is_not_given, numbers_in, with_synonyms_joined
from fedlens.data.manifest_file import further_columns
from fedlens.data.names import same_name, word

AGE = "age"
AGE_BANDS = ("under 50", "50 to 64", "65 and over")
_AGE_EDGES, _OLDEST = (0, 50, 65), 120
_SPELLINGS = {
    AGE: ("age", "patientage", "ageyears", "ageapprox"),
    "sex": ("sex", "gender", "patientsex", "patientgender"),
    "device": ("device", "scanner", "manufacturer", "machine", "camera", "vendor"),
}
_MOST_VALUES = 8


def trait_cells(rows: pd.DataFrame, name: str) -> pd.Series | None:
    """Return the sheet's column for a trait, in lower case and with NaN where it is not given."""
    columns = {word(column.removeprefix("sheet_")): column for column in further_columns(rows)}
    found = [columns[one] for one in _SPELLINGS.get(word(name), [word(name)]) if one in columns]
    if not found:
        return None
    text = rows[found[0]].astype("str").fillna("").map(same_name).astype("str")
    return with_synonyms_joined(text.mask(is_not_given(text)))


def ages(rows: pd.DataFrame) -> pd.Series:
    """Return each row's age in years, which may be written as `61`, `61,5` or DICOM's `061Y`."""
    if (cells := trait_cells(rows, AGE)) is None:
        return pd.Series(np.nan, rows.index)
    years = numbers_in(cells.str.replace(",", ".").str.replace(r" ?y(ears?)?$", "", regex=True))
    return years.where(years.between(0, _OLDEST))


def traits(rows: pd.DataFrame, names: Iterable[str]) -> dict[str, pd.Series]:
    """Give every row its value of each trait that has few values. Ages fall into `AGE_BANDS`."""
    found = {}
    for name in dict.fromkeys(map(word, names)):
        values = trait_cells(rows, name)
        if name == AGE:
            bands = pd.cut(ages(rows), [*_AGE_EDGES, np.inf], right=False, labels=AGE_BANDS)
            values = bands.astype("str")
        if values is not None and 0 < values.nunique() <= _MOST_VALUES:
            found[name] = values
    return found


def in_order(values: Iterable[str]) -> list[str]:
    """Sort a trait's values: age bands from the youngest, and others by their names."""
    return sorted(values, key=lambda value: (value != AGE_BANDS[0], value))
