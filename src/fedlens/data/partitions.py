"""Sharing groups out among simulated clients. Only a simulation can do this."""

import numpy as np
import pandas as pd

from fedlens.data.groups import Group, shuffled_groups, strata
from fedlens.data.splits import SPLITS
from fedlens.errors import DataError
from fedlens.params.data import Partition
from fedlens.seeds import generator


def partition(rows: pd.DataFrame, settings: Partition, seed: int) -> tuple[pd.Series, list[str]]:
    """Return each row's client, and the clients in order."""
    if settings.kind is None and "client" in rows and rows["client"].notna().any():
        return _as_given(rows, seed)
    sites = rows["site"].unique().tolist()
    kind = settings.kind_for(len(sites))
    groups = {s: shuffled_groups(rows[rows["split"] == s], seed, "partition") for s in SPLITS}
    if kind == "site":
        client = rows["group"].map({g.name: g.site for split in groups.values() for g in split})
        present = set(client)
        return client, [site for site in sites if site in present]

    minimum = settings.min_groups if kind == "dirichlet" else 1
    _require_groups(len(groups["train"]), settings.clients, minimum)
    rng = generator(seed, "dirichlet")
    # One draw serves all splits, so that a client is tested on the mix that it trains on.
    shares = {
        label: rng.dirichlet(np.full(settings.clients, settings.alpha))
        for label in sorted(strata(rows).unique())
    }
    owner: dict[str, int] = {}
    for split, members in groups.items():
        if kind == "stratified":
            owner |= _deal_evenly(members, settings.clients)
        elif members:
            owner |= _deal_by_shares(members, shares, minimum if split == "train" else 0)
    width = len(str(settings.clients))
    names = [f"client-{number + 1:0{width}d}" for number in range(settings.clients)]
    return rows["group"].map({group: names[number] for group, number in owner.items()}), names


def _as_given(rows: pd.DataFrame, seed: int) -> tuple[pd.Series, list[str]]:
    """Return a manifest's clients.

    A group that several of them hold goes to the one with most of it.
    """
    stated = rows.dropna(subset="client")
    groups = shuffled_groups(stated.assign(site=stated["client"]), seed, "partition")
    client = rows["group"].map({group.name: group.site for group in groups})
    if (stated["client"] == stated["site"]).mean() > 0.5:
        client = client.fillna(rows["site"])
    if missing := int(client.isna().sum()):
        raise DataError(
            f"{missing} images have no client, and the others do. Fill in the manifest's client "
            "column, or set data.partition.kind to deal all of them anew."
        )
    sites, present = rows["site"].unique().tolist(), set(client)
    return client, [site for site in sites if site in present] + sorted(present - set(sites))


def _require_groups(groups: int, clients: int, minimum: int) -> None:
    if clients * minimum > groups:
        also = " or data.partition.min_groups" if minimum > 1 else ""
        raise DataError(
            f"{clients} sites need at least {clients * minimum} training groups (a group is a "
            f"patient, or an image without one), and there are {groups}. Lower "
            f"data.partition.clients{also}, or add data."
        )


def _deal_evenly(groups: list[Group], clients: int) -> dict[str, int]:
    """Give each group to the client with fewest groups of its site and class, then images."""
    total = np.zeros(clients)
    held: dict[tuple[str, str], np.ndarray] = {}
    owner = {}
    for group in sorted(groups, key=lambda group: (group.label, group.site)):
        stratum = held.setdefault((group.label, group.site), np.zeros(clients))
        owner[group.name] = client = int(np.lexsort((total, stratum))[0])
        stratum[client] += 1
        total[client] += group.size
    return owner


def _deal_by_shares(
    groups: list[Group], shares: dict[str, np.ndarray], minimum: int
) -> dict[str, int]:
    """First each client picks its minimum; then each group goes to whoever is owed most."""
    left: dict[str, list[Group]] = {}
    for group in groups:
        left.setdefault(group.label, []).append(group)
    owed = {label: shares[label] * len(left[label]) for label in left}
    owner = {}

    def give(label: str, client: int) -> None:
        group = left[label].pop()
        owner[group.name] = client
        owed[label][client] -= 1

    for client in list(range(len(shares[groups[0].label]))) * minimum:
        give(max((owed[label][client], label) for label in left if left[label])[1], client)
    for label in left:
        while left[label]:
            give(label, int(owed[label].argmax()))
    return owner
