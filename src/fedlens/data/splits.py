"""One site's split into training, validation and test groups, stratified by class."""

import pandas as pd

from fedlens.data.groups import Group, shuffled_groups
from fedlens.params.data import Split

SPLITS = ("train", "val", "test")


def split_site(rows: pd.DataFrame, settings: Split) -> pd.Series:
    by_class: dict[str, list[Group]] = {}
    for group in shuffled_groups(rows, settings.seed, "split"):
        by_class.setdefault(group.label, []).append(group)
    split_of: dict[str, str] = {}
    for groups in by_class.values():
        images = sum(group.size for group in groups)
        test, groups = _hold_out(groups, settings.test * images, keep=2 if settings.val else 1)
        val, train = _hold_out(groups, settings.val * images, keep=1)
        for split, chosen in zip(SPLITS, (train, val, test), strict=True):
            split_of |= {group.name: split for group in chosen}
    return rows["group"].map(split_of)


def _hold_out(groups: list[Group], target: float, keep: int) -> tuple[list[Group], list[Group]]:
    """Take, in order, the groups that bring the image count nearer to `target`.

    One is taken even if it overshoots, so that a rare class is still evaluated; `keep` groups
    are left for later splits, or one where there are too few for that.
    """
    if target == 0 or len(groups) < 2:
        return [], groups
    most = max(1, len(groups) - keep)
    taken: set[Group] = set()
    images = 0
    for group in groups:
        if len(taken) < most and images + group.size / 2 <= target:
            taken.add(group)
            images += group.size
    taken = taken or {min(groups, key=lambda group: group.size)}
    return [g for g in groups if g in taken], [g for g in groups if g not in taken]
