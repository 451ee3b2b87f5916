"""Intervals at the edges and with few patients, and the sample sizes that follow from them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedlens
from benchmarks.coverage import (
    Design,
    Task,
    coverage,
    equal_sites,
    false_verdicts,
    federation,
    gain_found,
    one_site,
    summary,
)
from fedlens import FedlensError
from fedlens.metrics.bounds import IntervalModel
from fedlens.metrics.calibration import calibration_errors, net_benefit, reliability
from fedlens.metrics.intervals import FOLD, Estimate, estimate
from fedlens.metrics.over_seeds import OverSeeds
from fedlens.metrics.results import Results
from fedlens.metrics.tables import at_prevalence
from fedlens.targets.classes import Classes

CLASSES = ("well", "ill")


def rows_of(is_ill, ill):
    label, ill = np.where(is_ill, "ill", "well"), np.asarray(ill, float)
    return pd.DataFrame({"group": range(len(ill)), "label": label, "p_well": 1 - ill, "p_ill": ill})


def test_ten_of_ten_has_wilsons_bound_and_nothing_collapses():
    is_ill = np.arange(40) < 10
    found = estimate(rows_of(is_ill, 0.1 + 0.8 * is_ill), Classes(CLASSES, "ill"), 200)
    wilson = stats.binomtest(10, 10).proportion_ci(method="wilson")
    assert found["sensitivity"].interval == pytest.approx(tuple(wilson))
    for name, own in (found | at_prevalence(found, 0.05)).items():
        low, high = own.interval
        assert name == "loss" or 0 < low < 0.995 < high == own.value == 1, name
    low, high = (found["auc"] - found["auc"]).interval
    assert low < 0 < high


def test_an_exactly_calibrated_set_has_an_ece_of_zero_within_its_interval():
    rows = rows_of(np.tile([0, 0, 0, 1, 0, 1, 1, 1], 10), np.tile(np.repeat([0.25, 0.75], 4), 10))
    ece = calibration_errors(rows, Classes(CLASSES, "ill"), 200)["ece"]
    assert (ece.value, ece.interval[0]) == pytest.approx((0, 0))
    assert 0.03 < ece.interval[1] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("design", [Design(5, 3, 0.9), Design(15, 1, 0.8, 2)])
def test_every_kind_of_interval_covers(design):
    assert coverage(design, draws=150, resamples=100).min() >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "trials",
    [
        lambda: one_site(Task((70, 30), 60, 0.7, folds=5), 200, ["auc"]),
        lambda: one_site(Task((60, 25, 12, 6), 10, 2), 150, ["auc", "recall_macro", "f1_macro"]),
        lambda: federation([Task((30, 15), 20, 1.5, folds=5)] * 2, 150),
    ],
    ids=["folds", "macro", "overall gain"],
)
def test_intervals_of_fitted_heads_cover_and_are_not_too_wide(trials):
    # So few trials leave slack on both sides. The benchmark holds the targets themselves.
    found = summary(trials())
    assert found["coverage"].min() >= 0.9
    assert found["width"].max() <= 1.45


@pytest.mark.slow
def test_few_reports_give_a_verdict_where_no_site_has_a_difference():
    assert false_verdicts(equal_sites(Task((30, 15), 10, 1.5), 600), sites=10) <= 0.1


def test_only_several_folds_widen_an_interval():
    is_ill = np.arange(200) < 100
    rows = rows_of(is_ill, 0.3 * is_ill + 0.7 * np.random.default_rng(0).random(200))
    plain, one, five = (
        np.ptp(estimate(own, Classes(CLASSES, "ill"), 200)["accuracy"].interval)
        for own in (rows, rows.assign(**{FOLD: 0}), rows.assign(**{FOLD: np.arange(200) % 5}))
    )
    assert plain == one == pytest.approx(five / 1.55**0.5, rel=0.02)


def test_a_gain_has_the_unbiased_variance_of_its_pairs():
    rng, is_ill = np.random.default_rng(0), np.arange(45) < 15
    first = is_ill + rng.normal(size=45)
    scores = [1 / (1 + np.exp(-own)) for own in (first, first + 0.5 * rng.normal(size=45))]
    wins = np.subtract(*(1.0 * (own[is_ill, None] > own[~is_ill]) for own in scores))
    wins -= wins.mean()
    by_hand = (wins.sum(0) ** 2).sum() + (wins.sum(1) ** 2).sum() - (wins**2).sum()
    ours, theirs = (estimate(rows_of(is_ill, own), Classes(CLASSES), 5000)["auc"] for own in scores)
    assert (ours - theirs).variance == pytest.approx(by_hand / wins.size**2, rel=0.15)


def test_an_auc_compares_only_what_one_folds_model_has_scored():
    is_ill, folds = np.tile([0, 0, 1, 1], 3), np.repeat([0, 1, 2], 4)
    rows = rows_of(is_ill, 1 / (1 + np.exp(-is_ill - 4 * (folds - 1))))
    assert estimate(rows, Classes(CLASSES), 100)["auc"].value == pytest.approx(2 / 3)
    rows[FOLD] = folds
    assert estimate(rows, Classes(CLASSES), 100)["auc"].value == 1
    false, true = Results.of(rows, Classes(CLASSES)).curves["ill"]
    assert np.trapezoid(true, false) == 1


def test_a_studys_difference_stays_in_range_and_too_little_gets_no_verdict():
    rng, is_ill = np.random.default_rng(0), np.arange(60) < 20

    def cell(rows, *scores):
        found = [estimate(rows_of(is_ill, s)[rows], Classes(CLASSES), 100)["auc"] for s in scores]
        return OverSeeds(found, 60)

    good, poor = 0.5 * is_ill + 0.5 * rng.random(60), rng.random(60)
    everyone, few = slice(None), slice(17, None)
    assert (cell(everyone, good, poor) - cell(everyone, poor, good)).interval(4) == (-1, 1)
    assert (cell(everyone, poor) - cell(everyone, poor)).verdict(1, 0.02) == "tie"
    assert (cell(everyone, good) - cell(everyone, poor)).verdict(1, 0.02) == "better"
    assert (cell(few, good) - cell(few, poor)).verdict(1, 0.02) == "too little data"
    assert cell(everyone, good, good).share_interval()[0] < 0.95


def test_a_p_value_is_the_paired_t_tests():
    changes = np.random.default_rng(1).normal(0.3, 1, 12)
    spread = changes.std() / 12**0.5
    found = Estimate(changes.mean(), np.array([-1, 1]) * spread / 2**0.5, groups=12)
    test = stats.ttest_1samp(changes, 0)
    assert (found.p_value, *found.interval) == pytest.approx(
        (test.pvalue, *test.confidence_interval())
    )


def test_net_benefit_by_hand():
    rows = rows_of([1, 1, 0, 1, 0, 0, 0, 0], [0.95, 0.65, 0.55, 0.35, 0.25, 0.15, 0.05, 0.05])
    benefit = net_benefit(reliability(rows, Classes(CLASSES, "ill")))
    assert benefit.loc[0.2].tolist() == pytest.approx([3 / 8 - 2 / 8 / 4, 3 / 8 - 5 / 8 / 4])
    assert benefit.loc[0.5].tolist() == pytest.approx([2 / 8 - 1 / 8, 3 / 8 - 5 / 8])


def test_the_positives_that_show_a_sensitivity():
    def needed(**asked):
        return int(fedlens.plan_sample(**asked)["positives"][0])

    def lower_end(found, count):
        rows = rows_of(np.arange(count + 5) < count, 0.1 + 0.8 * (np.arange(count + 5) < found))
        return estimate(rows, Classes(CLASSES, "ill"), 2000)["sensitivity"].interval[0]

    assert (needed(sensitivity=0.9), needed(sensitivity=0.95)) == (35, 73)
    assert lower_end(34, 34) < 0.9 < lower_end(35, 35)
    count = needed(sensitivity=0.8, expected=0.9)
    shown = [
        k
        for k in range(count + 1)
        if IntervalModel("share", count).interval(k / count, np.nan)[0] > 0.8
    ]
    stated = fedlens.plan_sample(sensitivity=0.8, expected=0.9)["power"][0]
    assert 0.8 <= stats.binom.pmf(shown, count, 0.9).sum() == pytest.approx(stated)
    assert "not clearly above" in fedlens.plan_sample(sensitivity=0.9, expected=0.9)["reason"][0]


@pytest.mark.slow
def test_a_planned_study_finds_its_gain_as_often_as_it_says():
    count = int(fedlens.plan_sample(gain=0.1, auc=0.7)["positives"][0])
    rng = np.random.default_rng(0)
    assert 0.72 < np.mean([gain_found(count, (0.7, 0.8), 0.8, rng) for _ in range(250)]) < 0.88


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({}, "Give a pilot"),
        ({"sensitivity": 90}, "between 0 and 1"),
        ({"gain": 0.2}, "cannot gain"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(asked, message):
    with pytest.raises(FedlensError, match=message):
        fedlens.plan_sample(**asked)
