"""One site's split into training, validation and test groups, stratified by class."""

import numpy as np
import pandas as pd

from fedlens.data.groups import STRATUM, Group, shuffled_groups
from fedlens.errors import DataError
from fedlens.params.data import Split

SPLITS = ("train", "val", "test")
RANKED_SPLITS = ("train", "val", "calibration", "test", "external")
"""From the least to the most held out. A group that spans several keeps the last of them."""
_FOLDS, _FEW_TEST_IMAGES = 5, 50
FEWEST_GROUPS_LEFT = 3
"""Of each class, when a site's training images are cut."""


def folds_for_few(manifest: pd.DataFrame) -> int | None:
    """Return the folds to use where the test split is small, and every site has the groups."""
    rows = manifest[manifest["split"].isin(SPLITS)]
    is_small = (rows["split"] == "test").sum() < _FEW_TEST_IMAGES
    keys = ["site"] if STRATUM in rows else ["site", "label"]
    groups = [rows.groupby(key)["group"].nunique().min() for key in keys]
    return _FOLDS if is_small and min(groups) >= _FOLDS else None


def split_site(rows: pd.DataFrame, settings: Split) -> pd.Series:
    if settings.folds:
        return split_by_fold(rows, assign_folds(rows, settings), settings)
    split_of: dict[str, str] = {}
    for groups in _by_class(rows, settings.seed, "split"):
        test, rest = _hold_out(groups, settings.test * len(groups), keep=2 if settings.val else 1)
        val, train = _hold_out(rest, settings.val * len(groups), keep=1)
        for split, chosen in zip(SPLITS, (train, val, test), strict=True):
            split_of |= {group.name: split for group in chosen}
    return rows["group"].map(split_of)


def assign_folds(rows: pd.DataFrame, settings: Split) -> pd.Series:
    """Give each group to the fold with the fewest groups of its class, then the fewest images."""
    assert settings.folds
    if (count := rows["group"].nunique()) < settings.folds:
        raise DataError(
            f"Site '{rows['site'].iloc[0]}' has {count} groups, too few for {settings.folds} "
            "folds. Lower data.split.folds."
        )
    total, fold_of = np.zeros(settings.folds), {}
    for groups in _by_class(rows, settings.seed, "folds"):
        held = np.zeros(settings.folds)
        for group in groups:
            fold_of[group.name] = fold = int(np.lexsort((total, held))[0])
            held[fold] += 1
            total[fold] += group.size
    return rows["group"].map(fold_of)


def split_by_fold(rows: pd.DataFrame, folds: pd.Series, settings: Split) -> pd.Series:
    assert settings.folds
    val = settings.val * settings.folds / (settings.folds - 1)
    # Each fold draws its own validation groups, so that none is kept from training in all.
    inner = Split(val=val, test=0, seed=settings.seed * settings.folds + settings.fold)
    return split_site(rows[folds != settings.fold], inner).reindex(rows.index, fill_value="test")


def beyond_limits(rows: pd.DataFrame, settings: Split) -> pd.Series:
    """Mark the rows that `train_images` leaves out. Groups stay whole, classes in proportion."""
    if not (limits := settings.train_images):
        return pd.Series(False, rows.index)
    training, left_out = rows[rows["split"] == "train"], set[str]()
    # A group at several sites counts only at the one that will train on it.
    site_of = {group.name: group.site for group in shuffled_groups(training, settings.seed, "cut")}
    for site, own in training.groupby(training["group"].map(site_of)):
        limit = limits.get(site) if isinstance(limits, dict) else limits
        if limit is None or limit >= len(own):
            continue
        for groups in _by_class(own, settings.seed, "cut"):
            room = sum(group.size for group in groups) * limit / len(own)
            for count, group in enumerate(groups):
                if count < FEWEST_GROUPS_LEFT or group.size / 2 <= room:
                    room -= group.size
                else:
                    left_out.add(group.name)
    return rows["group"].isin(left_out)


def _by_class(rows: pd.DataFrame, seed: int, purpose: str) -> list[list[Group]]:
    by_class: dict[str, list[Group]] = {}
    for group in shuffled_groups(rows, seed, purpose):
        by_class.setdefault(group.label, []).append(group)
    return list(by_class.values())


def _hold_out(groups: list[Group], target: float, keep: int) -> tuple[list[Group], list[Group]]:
    """Take the first `target` groups, rounded, whatever their sizes.

    One is taken even if it overshoots, so that a rare class is still evaluated; `keep` groups
    are left for later splits, or one where there are too few for that.
    """
    if target == 0 or len(groups) < 2:
        return [], groups
    count = max(1, min(int(target + 0.5), len(groups) - keep))
    return groups[:count], groups[count:]
