"""Keeping each group in one split, once duplicates have joined groups across sites."""

import pandas as pd

from fedlens.data.site import most_held_out
from fedlens.data.splits import SPLITS
from fedlens.params.data import Split


def separate(rows: pd.DataFrame, settings: Split) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows that stay, and those dropped, with the split that they would have leaked into.

    A group takes its most held-out split. A drawn row moves there. A row whose split came with
    the data is dropped, and so is one that would have to join an external or calibration set.
    """
    if "fold" in rows:  # Or a joined group would be tested in two folds.
        fold = rows["fold"].groupby(rows["group"]).transform("min")
        in_folds = rows["fold"].notna()
        redrawn = rows["split"].replace("test", "train").mask(fold == settings.fold, "test")
        rows = rows.assign(split=redrawn.where(in_folds, rows["split"]))
    target = most_held_out(rows["split"], rows["group"])
    stuck = (rows["split"] != target) & (rows["given"].notna() | ~target.isin(SPLITS))
    kept = rows.assign(split=target)[~stuck].reset_index(drop=True)
    return kept, rows.assign(leaks_into=target)[stuck].reset_index(drop=True)
