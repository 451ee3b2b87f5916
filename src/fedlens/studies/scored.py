"""The images that a cell is judged on."""

import pandas as pd

from fedlens.params import Params


def held_out(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["split"].isin(["test", "external"])]


def scored_rows(table: pd.DataFrame, params: Params, site: str | None = None) -> pd.DataFrame:
    """The site that is held out; or else the test split; or, without one, the external sets."""
    if site is not None:
        return held_out(table[table["site"] == site])
    external = table[table["split"] == "external"]
    if params.data.hold_out:
        return external[external["site"] == params.data.hold_out]
    test = table[table["split"] == "test"]
    return test if len(test) else external
