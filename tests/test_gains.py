"""Gains within sites: their mean, their verdicts, and classes that a site has too few of."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from fedlens.evaluation.difference import Difference
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.intervals import estimate, mean_over_sites
from fedlens.metrics.tables import gain_table, too_few_notes
from fedlens.params.evaluate import Evaluate
from fedlens.params.studies import Ablation
from fedlens.report.answer import site_verdicts
from fedlens.report.results import comparison_table
from fedlens.studies import summary
from fedlens.targets.classes import Classes
from fedlens.targets.metric import Criterion

SETTINGS, AUC = Evaluate(resamples=200), Criterion.built_in("auc")


def scored(counts, seed, skill=1.0, knows_site=False):
    """`counts` has each site's patients of each class."""
    rng, parts = np.random.default_rng(seed), []
    for site, own in counts.items():
        classes, labels = list("xyz"[: len(own)]), np.repeat(np.arange(len(own)), own)
        logits = skill * np.eye(len(own))[labels] + rng.normal(size=(len(labels), len(own)))
        if knows_site:
            logits += np.log(own)
        rows = pd.DataFrame(special.softmax(logits, axis=1), columns=[f"p_{c}" for c in classes])
        parts.append(rows.assign(label=np.array(classes)[labels], site=site, client=site))
    rows = pd.concat(parts, ignore_index=True)
    ids = dict.fromkeys(("group", "image_id", "digest", "patient"), rows.index.astype(str))
    return rows.assign(split="test", crop="", **ids)


def scores_of(**tables):
    classes = tuple(sorted(tables["trained"]["label"].unique()))
    return RowScores(tables, Classes(classes), SETTINGS)


def gains(alone, federated):
    sites = dict.fromkeys(federated["site"], 50)
    return gain_table(scores_of(alone=alone, trained=federated), ["alone", "federated"], sites, [])


def as_run(rows, clients=()):
    scores = scores_of(trained=rows)
    return SimpleNamespace(
        bundle=SimpleNamespace(
            classes=scores.classes, target=scores.target, clients=clients, synthetic=False
        ),
        metric=AUC,
        params=SimpleNamespace(data=SimpleNamespace(hold_out=None), evaluate=SETTINGS),
        out_of_fold=rows,
        scored=lambda: rows,
        scores=lambda: scores,
    )


def notes_on(table, rows):
    comparison = SimpleNamespace(table=table, runs={0: as_run(rows)}, notes=[], metric=AUC)
    return " ".join(comparison_table(comparison).notes)


@pytest.mark.parametrize("one_source", [False, True])
def test_knowing_where_a_class_is_common_is_no_gain(one_source):
    counts = {"a": (90, 10), "b": (10, 90)}
    plain, knowing = scored(counts, 0), scored(counts, 0, knows_site=True)
    assert np.diff([roc_auc_score(rows["label"], rows["p_y"]) for rows in (plain, knowing)]) > 0.1
    assert gains(plain, knowing)["gain"].tolist() == pytest.approx([0, 0, 0])

    if one_source:  # It is dealt to clients, and each has its own model.
        plain, knowing = plain.assign(site="all"), knowing.assign(site="all")
    runs = as_run(knowing, clients=("a", "b") * one_source), as_run(plain)
    assert Difference.between(*runs).table.iloc[-1][["difference", "verdict"]].tolist() == [
        0,
        "tie",
    ]
    cells = [summary.CellRuns({0: [run]}) for run in runs]
    found = summary.compare(*cells, Ablation(), 1)
    assert (found["difference"], found["verdict"]) == (0, "tie")


def test_the_overall_row_is_the_mean_of_the_sites_with_enough_patients():
    counts = {"a": (60, 20), "b": (30, 12), "tiny": (30, 2), "well": (30, 0)}
    alone, federated = (scored(counts, seed, 1 + seed) for seed in (0, 1))
    table = gains(alone, federated).set_index("site")
    columns = ["alone", "federated", "gain"]
    np.testing.assert_allclose(table[columns].iloc[-1], table[columns][:2].mean())
    assert "'All sites' leaves out tiny, well." in notes_on(table.reset_index(), alone)

    def auc(rows, site):
        return estimate(rows[rows["site"] == site], Classes(("x", "y")), 200)["auc"]

    own = [auc(federated, site) - auc(alone, site) for site in "ab"]
    first, second = (one.standard_error**2 / 4 for one in own)
    freedom = (first + second) ** 2 / (first**2 / 19 + second**2 / 11)
    welch = stats.t.interval(0.95, freedom, table["gain"].iloc[-1], (first + second) ** 0.5)
    assert tuple(table[["gain_low", "gain_high"]].iloc[-1]) == pytest.approx(welch)
    assert mean_over_sites(own).interval == pytest.approx(welch)


def test_a_rare_class_is_named_and_left_out_of_its_sites_gain():
    counts = {"a": (40, 40, 1), "b": (30, 30, 30)}
    alone, federated = scored(counts, 0, 0.3), scored(counts, 0, 2)
    table = gains(alone, federated)
    common = federated.query("site == 'a' and label != 'z'")
    by_hand = np.mean([roc_auc_score(common["label"] == c, common[f"p_{c}"]) for c in "xy"])
    assert table["federated"][0] == pytest.approx(by_hand)
    assert table["gain_high"][0] - table["gain_low"][0] < 0.25
    assert site_verdicts(table) == {"a": "gains", "b": "gains"}
    two_runs = Difference.between(as_run(federated), as_run(alone))
    np.testing.assert_allclose(two_runs.table["difference"], table["gain"])
    for notes in (
        notes_on(table, alone),
        " ".join(two_runs.notes),
        *too_few_notes(scores_of(trained=federated)),
    ):
        assert "groups at a (z)." in notes


@pytest.mark.parametrize(("others", "verdict"), [(0, "gains"), (1, "gains"), (9, "undecided")])
def test_a_verdict_allows_for_the_number_of_sites(others, verdict):
    # A t of 2.5 with 29 degrees of freedom has a p-value of 0.018.
    reach = stats.t.ppf(0.975, 29) * 0.02
    table = pd.DataFrame({"site": [*map(str, range(1 + others)), "few", "all sites"], "gain": 0.05})
    table = table.assign(gain_low=0.05 - reach, gain_high=0.05 + reach)
    table["rarest_class_groups"] = np.where(table["site"] == "few", 3, 30)
    found = site_verdicts(table)
    assert (found["0"], found["few"]) == (verdict, "too little data")
