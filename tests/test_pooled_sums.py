"""Pooled metrics from the sites' sums, against scikit-learn and the ordinary bootstrap."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics

from benchmarks.coarse_scores import pooled_sums, sums_of
from fedlens.metrics.intervals import estimate
from fedlens.metrics.validation_counts import bin_probabilities, cells
from fedlens.targets.classes import Classes

# These rest on the few cells at one end of the curve, within which the order is lost.
FROM_ONE_END = ("average_precision", "sensitivity_at_specificity")


def site(rng, groups, classes, shift):
    labels = np.repeat(np.arange(groups) % classes, 2)
    shared = np.repeat(rng.normal(size=(groups, classes)), 2, axis=0)
    logits = 1.5 * np.eye(classes)[labels] + shared + rng.normal(shift, 0.5, shared.shape)
    return labels, softmax(2 * logits, axis=1), np.repeat(np.arange(groups), 2)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("is_coarse", "slack"), [(False, 0.005), (True, 0.01)])
def test_values_and_intervals_match_those_of_the_pooled_scores(classes, is_coarse, slack):
    rng = np.random.default_rng(0)
    sites = [
        site(rng, groups, classes, np.eye(classes)[0] * n) for n, groups in enumerate((90, 150))
    ]
    labels, probabilities = (np.concatenate([one[n] for one in sites]) for n in (0, 1))
    total = pooled_sums(sites, 5, is_coarse)
    found = total.estimates | total.calibration_errors
    digits = 1e-3 if is_coarse else 1e-6
    scores = probabilities[:, 1] if classes == 2 else probabilities
    against_rest = metrics.log_loss(labels == 0, probabilities[:, 0])
    assert total.of_class(0)["loss"].value == pytest.approx(against_rest, rel=digits)
    assert total.rarest_class_groups == 240 // classes

    auc = metrics.roc_auc_score(labels, scores, multi_class="ovr")
    assert found["auc"].value == pytest.approx(auc, abs=slack)
    assert found["loss"].value == pytest.approx(metrics.log_loss(labels, probabilities), digits)
    assert found["brier"].value == pytest.approx(metrics.brier_score_loss(labels, scores), digits)
    f1 = metrics.f1_score(labels, probabilities.argmax(axis=1), average="macro")
    assert found["f1_macro"].value == pytest.approx(f1)

    names = list("abc"[:classes])
    rows = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in names])
    rows = rows.assign(label=np.array(names)[labels], group=np.arange(len(labels)) // 2)
    for name, expected in estimate(rows, Classes(names, "b"), 1000).items():
        if is_coarse and name in FROM_ONE_END:
            continue
        slack = np.ptp(expected.interval) * (0.3 if name in FROM_ONE_END else 0.15)
        assert found[name].interval == pytest.approx(expected.interval, abs=slack), name


def test_every_cell_has_enough_groups_and_every_row_one_cell():
    rng = np.random.default_rng(1)
    for _ in range(200):
        size, least = rng.integers(1, 60), rng.integers(2, 8)
        bins, groups = rng.integers(0, 25, size), rng.integers(0, 15, size)
        found = list(cells(bins, groups, least))
        assert all(len(set(groups[rows])) >= least for rows in found)
        covered = sorted(row for rows in found for row in rows)
        assert covered == (list(range(size)) if len(set(groups)) >= least else [])
        assert sum(len(set(groups[rows])) for rows in found) in (0, len(set(groups)))


def test_the_two_classes_histograms_are_one_so_no_score_lies_in_their_difference():
    rng, labels = np.random.default_rng(3), np.arange(22) % 2
    probabilities = softmax(rng.normal(size=(22, 2)) + np.eye(2)[labels], axis=1)
    histogram = sums_of(labels, probabilities, np.arange(22), 5)["histogram"]
    np.testing.assert_allclose(histogram[0], histogram[1, ::-1, ::-1], atol=1e-6)


def test_scores_with_the_same_cells_give_the_same_counts():
    """1, 5, 6 and 2, 3, 7 have one mean and one deviation."""

    def counts(steps):
        bins = 2048 + 20 * np.array([*steps, 9, 12, 14, *np.negative(steps)])
        positive = bin_probabilities()[bins]
        labels = np.repeat([1, 0], [6, 3])
        scores = np.column_stack([1 - positive, positive])
        sums = sums_of(labels, scores, np.arange(9), 3)
        return {key: sums[key] for key in ("histogram", "confusion", "reliability")}

    first, second = counts([1, 5, 6]), counts([2, 3, 7])
    for key, array in first.items():
        np.testing.assert_allclose(array, second[key], atol=1e-6, err_msg=key)
