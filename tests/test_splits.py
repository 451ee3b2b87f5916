import numpy as np
import pandas as pd
import pytest

from fedlens import FedlensError
from fedlens.data.groups import join
from fedlens.data.partitions import partition
from fedlens.data.splits import assign_folds, beyond_limits, split_site
from fedlens.params.data import Partition, Split


def random_rows(seed, patients=120, most_images=6, classes=3, sites=2):
    rng = np.random.default_rng(seed)
    rows = []
    for patient in range(patients):
        label, site = rng.integers(classes), rng.integers(sites)
        for _ in range(rng.integers(1, most_images + 1)):
            own = label if rng.random() < 0.97 or most_images == 1 else rng.integers(classes)
            rows.append((f"s{site}/p{patient}", f"c{own}", f"s{site}"))
    return pd.DataFrame(rows, columns=["group", "label", "site"])


def with_split(rows, **settings):
    parts = [split_site(own, Split(**settings)) for _, own in rows.groupby("site")]
    return rows.assign(split=pd.concat(parts))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("kind", ["site", "stratified", "dirichlet"])
def test_no_group_spans_splits_or_clients(seed, kind):
    rng = np.random.default_rng(seed)
    rows = random_rows(seed, patients=rng.integers(60, 150), classes=rng.integers(2, 6))
    rows = with_split(rows, val=rng.uniform(0, 0.2), test=rng.uniform(0.05, 0.3), seed=seed)
    settings = Partition(kind=kind, clients=rng.integers(1, 9), alpha=10 ** rng.uniform(-3, 2))
    rows["client"], clients = partition(rows, settings, seed)
    assert rows.notna().all(axis=None)
    assert (rows.groupby("group")[["split", "client"]].nunique() == 1).all(axis=None)
    assert set(rows.query("split == 'train'")["client"]) == set(clients)


def test_each_class_at_each_site_gets_its_share():
    rows = with_split(random_rows(0, patients=600, most_images=1), val=0.1, test=0.25)
    for _, stratum in rows.groupby(["site", "label"]):
        counts = stratum["split"].value_counts()
        assert abs(counts["val"] - 0.1 * len(stratum)) <= 0.5
        assert abs(counts["test"] - 0.25 * len(stratum)) <= 0.5


@pytest.mark.parametrize(
    ("groups", "expected"), [(1, ["train"]), (2, ["test", "train"]), (3, ["test", "train", "val"])]
)
def test_a_rare_class_trains_first_and_is_then_evaluated(groups, expected):
    rows = pd.DataFrame({"group": list("abc")[:groups], "label": "rare", "site": "s"})
    assert sorted(split_site(rows, Split())) == expected


@pytest.mark.parametrize("seed", range(10))
def test_shares_are_of_groups_however_large_one_is(seed):
    groups = ["giant"] * 2000 + [f"p{n}" for n in range(49)]
    rows = pd.DataFrame({"group": groups, "label": "c", "site": "s"})

    def sizes(parts):
        return rows["group"].groupby(parts).nunique().to_dict()

    assert sizes(split_site(rows, Split(seed=seed))) == {"train": 40, "val": 5, "test": 5}
    assert set(sizes(assign_folds(rows, Split(folds=5, seed=seed))).values()) == {10}
    for settings in (Partition(kind="stratified"), Partition(kind="dirichlet", alpha=1e6)):
        client, _ = partition(rows.assign(split="train"), settings, seed)
        assert set(sizes(client).values()) == {25}


def test_the_split_follows_its_seed_and_not_the_row_order():
    rows = random_rows(1)
    first = with_split(rows)["split"]
    assert with_split(rows.sample(frac=1, random_state=0))["split"].sort_index().equals(first)
    assert not with_split(rows, seed=1)["split"].equals(first)


def test_stratified_clients_match_in_every_stratum():
    rows = with_split(random_rows(2, patients=400, most_images=1))
    rows["client"], _ = partition(rows, Partition(kind="stratified", clients=5), 0)
    counts = pd.crosstab([rows["split"], rows["site"], rows["label"]], rows["client"])
    assert (counts.max(axis=1) - counts.min(axis=1)).max() == 1


@pytest.mark.parametrize("seed", range(10))
def test_the_dirichlet_minimum_holds_even_when_it_takes_every_group(seed):
    rows = random_rows(seed, patients=40).assign(split="train")
    settings = Partition(kind="dirichlet", clients=10, alpha=0.001, min_groups=4)
    rows["client"], _ = partition(rows, settings, seed)
    assert rows.groupby("client")["group"].nunique().tolist() == [4] * 10


@pytest.mark.parametrize("alpha", [0.2, 5])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    rows = random_rows(0, patients=500, most_images=1, classes=2).assign(split="train")
    shares = []
    for seed in range(60):
        settings = Partition(kind="dirichlet", clients=4, alpha=alpha, min_groups=1)
        client, _ = partition(rows, settings, seed)
        shares.append(pd.crosstab(rows["label"], client, normalize="index").to_numpy())
    assert np.var(shares) == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.2)


def test_more_clients_than_groups():
    rows = random_rows(0, patients=5).assign(split="train")
    with pytest.raises(FedlensError, match=r"6 sites need.*there are 5.*partition.clients"):
        partition(rows, Partition(kind="stratified", clients=6), 0)


def test_joining_is_transitive_and_ignores_missing_keys():
    assert join(["p3", "p2", "p2", "p1", "p4", "p5"], ["x", "x", "y", "y", None, None]) == [
        *["p1"] * 4, "p4", "p5",
    ]  # fmt: skip


@pytest.mark.parametrize("seed", range(10))
def test_a_cut_site_keeps_three_of_a_rare_class_that_it_shares_with_another(seed):
    rows = [(f"{site}{n}", "well", site) for site in "ab" for n in range(100)]
    rows += [(f"own{n}", "ill", "a") for n in range(5)]
    rows += [(f"both{n}", "ill", site) for n in range(10) for site in "abb"]
    rows = pd.DataFrame(rows, columns=["group", "label", "site"]).assign(split="train")
    kept = rows[~beyond_limits(rows, Split(seed=seed, train_images=10))]
    clients, _ = partition(kept, Partition(kind="site"), seed)
    ill = kept[kept["label"] == "ill"].groupby(clients)["group"].nunique()
    assert ill.to_dict() == {"a": 3, "b": 3}
