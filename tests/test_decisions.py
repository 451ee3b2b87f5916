"""Calibration, thresholds and left-out scores, against slow and independent answers."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression, Ridge

from fedlens.methods.closed_form import feature_products, logits_when_left_out
from fedlens.methods.own_head import TrainingSet
from fedlens.methods.ridge import Moments
from fedlens.metrics.decisions import (
    DecisionRule,
    ScoreCounts,
    fit_scaling,
    loss_derivatives,
    smoothed_shares,
)
from fedlens.metrics.validation_counts import rounded
from fedlens.params.evaluate import Aim
from fedlens.targets.classes import Classes


def shrunk_logits(seed, images, shares, size=0.02):
    """As a strongly penalised ridge head gives them: the classes' shares, and a small signal."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(shares), images, p=shares)
    signal = 2 * np.eye(len(shares))[labels] + rng.normal(size=(images, len(shares)))
    return labels, 2 * np.array(shares) + size * signal


def scaling_of(labels, logits, **options):
    counts = np.bincount(labels, minlength=logits.shape[1])
    return fit_scaling(lambda at: loss_derivatives(labels, logits, at), counts, **options)


def test_two_classes_get_platts_scaling():
    labels, logits = shrunk_logits(0, 400, [0.85, 0.15])
    score, smoothing = (logits[:, 1] - logits[:, 0])[:, None], 2 / 402
    soft = (1 - smoothing) * labels + smoothing / 2
    twice = np.vstack([score, score]), np.repeat([1, 0], 400), np.append(soft, 1 - soft)
    reference = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10).fit(*twice)
    found = special.softmax(scaling_of(labels, logits).logits(logits), axis=1)
    np.testing.assert_allclose(found, reference.predict_proba(score), atol=1e-3)
    assert logits.argmax(axis=1).max() == 0 < found.argmax(axis=1).sum()


@pytest.mark.parametrize("size", [0.03, 1, 40])
@pytest.mark.parametrize("with_offsets", [True, False])
def test_several_classes_get_the_least_loss_also_from_two_sites_rounded_sums(size, with_offsets):
    labels, logits = shrunk_logits(1, 600, [0.8, 0.18, 0.02], size)
    targets = (1 - 2 / 602) * np.eye(3)[labels] + 2 / 602 / 3

    def loss(slope, offsets):
        return -(targets * special.log_softmax(slope * logits + offsets, axis=1)).sum()

    best = optimize.minimize(lambda w: loss(w[0] / size, w[1:] * with_offsets), np.zeros(4)).fun
    calls = []

    def from_sites(at):
        calls.append(parts := [loss_derivatives(labels[k::2], logits[k::2], at) for k in (0, 1)])
        return {key: sum(rounded(part[key], 13) for part in parts) for key in parts[0]}

    rule = fit_scaling(from_sites, np.bincount(labels), with_offsets)
    assert loss(1 / rule.temperature, np.array(rule.offsets or 0)) == pytest.approx(best, abs=0.01)
    assert len(calls) <= 10


@pytest.mark.parametrize("size", [-1, 0])
def test_a_useless_model_gives_the_shares_and_keeps_its_ranking(size):
    labels, logits = shrunk_logits(2, 200, [0.7, 0.3], size)
    rule = scaling_of(labels, logits)
    shares = smoothed_shares(np.bincount(labels))
    assert rule.temperature > 0
    probabilities = special.softmax(rule.logits(logits), axis=1)
    np.testing.assert_allclose(probabilities.mean(axis=0), shares, atol=1e-3)
    assert probabilities[:, 1].std() < 0.06


def test_the_threshold_lies_below_the_conformal_rank():
    scores = np.arange(1, 41) / 50
    counts = ScoreCounts.of(
        np.arange(40) % 2 == 1, scores, np.arange(40) // 4
    )  # Cases at 0.04, 0.08 and so on.
    # Of 20 cases, the floor(0.15 * 21) = third lowest, and the third highest of the others.
    assert counts.threshold(Aim("sensitivity", 0.85)) == pytest.approx(0.11)
    assert counts.threshold(Aim("specificity", 0.85)) == pytest.approx(0.71)
    # Ten patients may miss (0.15 * 11 - 1) / 10 of their cases, which is one.
    assert counts.threshold(Aim("sensitivity", 0.85, by_group=True)) == pytest.approx(0.07)
    few = ScoreCounts.of(np.arange(40) >= 38, scores, np.arange(40))
    assert few.threshold(Aim("sensitivity", 0.85)) == pytest.approx(2 / 40)


@pytest.mark.parametrize(
    ("negatives", "expected"),
    [([0.05] * 20, 0.5), ([0.05] * 19 + [0.7], 0.8), ([0.05] * 19 + [0.9015], 0.90175)],
)
def test_no_likely_case_is_given_up_where_that_spares_no_negative(negatives, expected):
    scores = np.append(negatives, 0.9 + np.arange(20) / 1000)  # The rank alone gives 0.9015.
    is_case, groups = np.arange(40) >= 20, np.arange(40)
    found = ScoreCounts.of(is_case, scores, groups).threshold(Aim("sensitivity", 0.85))
    assert found == pytest.approx(expected)
    mirrored = ScoreCounts.of(~is_case, 1 - scores, groups)
    assert mirrored.threshold(Aim("specificity", 0.85)) == pytest.approx(1 - expected)


@pytest.mark.parametrize("cases", [9, 14, 25, 60])
@pytest.mark.parametrize("aim", [Aim("sensitivity", 0.9), Aim("specificity", 0.8)])
def test_new_patients_reach_the_aim_on_average(cases, aim):
    rng, reached = np.random.default_rng(cases), []
    is_case = np.repeat([True, False], cases)
    for _ in range(1500):
        scores = special.expit(rng.normal(is_case))
        cut = special.logit(ScoreCounts.of(is_case, scores, np.arange(2 * cases)).threshold(aim))
        reached.append(special.ndtr(1 - cut if aim.metric == "sensitivity" else cut))
    assert aim.value <= np.mean(reached) <= aim.value + 1.5 / (cases + 1)


def test_a_rare_class_wins_where_it_is_likelier_than_usual():
    classes, probabilities = ("a", "b", "c"), np.array([[0.7, 0.2, 0.1], [0.9, 0.09, 0.01]])
    rows = pd.DataFrame(probabilities, columns=["p_a", "p_b", "p_c"]).assign(label="a")
    balanced = DecisionRule(priors=(0.8, 0.18, 0.02))
    for rule, positive, expected in (
        (DecisionRule(), None, "aa"),
        (balanced, None, "ca"),
        (balanced.model_copy(update={"threshold": 0.05}), "b", "bb"),
        (balanced.model_copy(update={"threshold": 0.3}), "b", "ca"),
    ):
        target = Classes(classes, positive)
        stored = target.decided(target.calibrated(rows, rule))["prediction"]
        served = target.answers(np.log(probabilities), rule)["prediction"]
        assert "".join(stored) == "".join(served) == expected


def regression_data(width):
    rng, groups = np.random.default_rng(3), np.repeat(np.arange(12), [1, 2, 3, 4] * 3)
    features = rng.normal(size=(12, width))[groups] + rng.normal(size=(30, width))
    return features, np.eye(2)[groups % 2], rng.uniform(0.5, 2, 30), groups


def refitted(features, targets, weights, groups, alpha):
    found = np.zeros_like(targets)
    for out in (groups == group for group in np.unique(groups)):
        ridge = Ridge(alpha).fit(features[~out], targets[~out], weights[~out])
        found[out] = ridge.predict(features[out])
    return found


@pytest.mark.parametrize("width", [5, 1100])
def test_a_sites_left_out_logits_are_those_of_the_pooled_head_without_each_group(width):
    features, targets, weights, groups = regression_data(width)
    inputs, site = np.c_[features, np.ones(30)], groups < 7
    products = feature_products([(inputs, targets, weights)])["products"]
    regression = Moments.of(products, 2).regression(30)
    fit = regression.heads(np.array([0.5]))[0], regression.hat_factor(0.5), np.array(3.0)
    found = logits_when_left_out([(inputs[site], targets[site], weights[site])], groups[site], *fit)
    alpha = 0.5 * np.diag(np.cov(features.T, aweights=weights, bias=True)).mean() * weights.sum()
    expected = 3 * refitted(features, targets, weights, groups, alpha)[site]
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_the_left_out_outputs_of_a_lent_head_are_those_without_each_group():
    data, used = TrainingSet(*regression_data(40)), np.arange(40) < 25
    scaled = (data.features / data.scale)[:, used]
    expected = refitted(scaled, data.targets, data.weights, data.groups, 5.0 * 25)
    np.testing.assert_allclose(data.left_out_outputs(used, 5.0), expected, atol=1e-8)
