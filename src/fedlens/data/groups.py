"""The group: a patient's images and any duplicates of them. Nothing ever divides one."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from fedlens.seeds import derive_seed


class Group(NamedTuple):
    name: str
    size: int
    label: str
    site: str


def join(names: Sequence[str], *keys: Iterable[Hashable]) -> list[str]:
    """Join rows that share a name or any key; each row gets the first name of its set."""
    sets = DisjointSet(names)
    for key in keys:
        first: dict[Hashable, str] = {}
        for name, value in zip(names, key, strict=True):
            if not pd.isna(value):
                sets.merge(name, first.setdefault(value, name))
    leader: dict[str, str] = {}
    for name in sorted(set(names)):
        leader.setdefault(sets[name], name)
    return [leader[sets[name]] for name in names]


def shuffled_groups(rows: pd.DataFrame, seed: int, purpose: str) -> list[Group]:
    """The groups, in an order that depends on the seed and not on which others are there.

    A group that has several classes counts as the rarest of them, and one at several sites
    belongs to the site that has most of it.
    """
    frequency = Counter(rows["label"].tolist())
    members: dict[str, list[tuple[str, str]]] = {}
    for name, label, site in zip(
        *(rows[c].tolist() for c in ("group", "label", "site")), strict=True
    ):
        members.setdefault(name, []).append((label, site))
    groups = []
    for name, images in members.items():
        labels, sites = zip(*images, strict=True)
        label = min(set(labels), key=lambda label: (frequency[label], label))
        groups.append(Group(name, len(images), label, max(sorted(set(sites)), key=sites.count)))
    return sorted(groups, key=lambda group: derive_seed(seed, group.name, purpose))
