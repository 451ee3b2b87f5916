import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics as reference

from fedlens.metrics.intervals import estimate
from fedlens.metrics.validation_counts import validation_counts, validation_metrics
from fedlens.params.evaluate import Evaluate
from fedlens.targets.classes import Classes
from fedlens.targets.classification import weighted_metrics
from fedlens.targets.metric import Cases


def as_cases(labels, probabilities, positive=None):
    return Cases(labels, probabilities, probabilities.argmax(axis=1), positive)


def score(labels, probabilities, positive=None):
    found = weighted_metrics(as_cases(labels, probabilities, positive), np.ones((1, len(labels))))
    return {name: values[0] for name, values in found.items()}


def counted(labels, probabilities):
    target = Classes(tuple("abcde"[: probabilities.shape[1]]))
    return validation_counts(
        as_cases(labels, probabilities), target, Evaluate(), np.arange(len(labels))
    )


def from_counts(total, classes=2):
    return validation_metrics(total, Classes(tuple("abcde"[:classes])), Evaluate())


def problem(seed, classes, count=300, sharpness=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    logits = (rng.normal(size=(count, classes)) + np.eye(classes)[labels]) * sharpness
    return labels, softmax(logits, axis=1)


@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("tied", [False, True])
def test_metrics_equal_scikit_learns_under_weights(classes, tied):
    labels, probabilities = problem(classes, classes)
    if tied:
        probabilities = probabilities[np.arange(300) % 12]
    weights = np.random.default_rng(0).integers(0, 4, size=(1, 300))
    found = weighted_metrics(as_cases(labels, probabilities, 1), weights)
    ours = {name: values[0] for name, values in found.items()}
    del ours["sensitivity_at_specificity"]  # test_targets.py has it.
    predicted, weighted = probabilities.argmax(axis=1), {"sample_weight": weights[0]}
    ranked = probabilities[:, 1] if classes == 2 else probabilities
    macro = {"average": "macro", "zero_division": 0, **weighted}
    or_nan = {"zero_division": np.nan, **weighted}
    assert ours == pytest.approx(
        {
            "auc": reference.roc_auc_score(labels, ranked, multi_class="ovr", **weighted),
            "average_precision": reference.average_precision_score(
                labels if classes == 2 else np.eye(classes)[labels], ranked, **weighted
            ),
            "kappa": reference.cohen_kappa_score(labels, predicted, **weighted),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted, **weighted),
            "accuracy": reference.accuracy_score(labels, predicted, **weighted),
            "f1_macro": reference.f1_score(labels, predicted, average="macro", **weighted),
            "sensitivity": reference.recall_score(labels == 1, predicted == 1, **weighted),
            "specificity": reference.recall_score(labels != 1, predicted != 1, **weighted),
            "f1_weighted": reference.f1_score(labels, predicted, average="weighted", **weighted),
            "precision_macro": reference.precision_score(labels, predicted, **macro),
            "recall_macro": reference.recall_score(labels, predicted, **macro),
            "ppv": reference.precision_score(labels == 1, predicted == 1, **or_nan),
            "npv": reference.precision_score(labels != 1, predicted != 1, **or_nan),
            "f1": reference.f1_score(labels == 1, predicted == 1, **weighted),
            "loss": reference.log_loss(labels, probabilities, **weighted),
        },
        nan_ok=True,
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_a_macro_mean_leaves_out_a_class_that_is_only_predicted():
    labels, probabilities = problem(0, 4)
    labels, probabilities = labels[labels < 3], probabilities[labels < 3]
    ours, predicted = score(labels, probabilities), probabilities.argmax(axis=1)
    means = reference.precision_recall_fscore_support(
        labels, predicted, labels=[0, 1, 2], average="macro"
    )
    assert [ours[f"{name}_macro"] for name in ("precision", "recall", "f1")] == pytest.approx(
        means[:3]
    )
    assert ours["recall_macro"] == pytest.approx(
        reference.balanced_accuracy_score(labels, predicted)
    )


def test_the_oral_papers_confusion_matrix():
    labels = np.repeat([1, 1, 0, 0], [18, 3, 9, 1])
    ours = score(labels, np.eye(2)[np.repeat([1, 0, 0, 1], [18, 3, 9, 1])], positive=1)
    percent = [
        round(100 * ours[name], 2) for name in ("sensitivity", "specificity", "f1", "accuracy")
    ]
    assert percent == [85.71, 90, 90, 87.10]


def test_the_oral_papers_two_sites_pool_by_their_size():
    def site(images, right, loss):
        """Right answers at 0.9, and wrong ones as sure as it takes to give this mean loss."""
        wrong = math.exp(-(loss * images + right * math.log(0.9)) / (images - right))
        true = np.repeat([0.9, wrong], [right, images - right])
        return counted(np.ones(images, int), np.column_stack([1 - true, true]))

    first, second = site(60, 52, 0.4098), site(56, 45, 0.5961)
    assert [round(from_counts(s)["accuracy"], 4) for s in (first, second)] == [
        0.8667,
        0.8036,
    ]
    pooled = from_counts({key: first[key] + second[key] for key in first})
    assert (round(pooled["accuracy"], 4), round(pooled["loss"], 4)) == (0.8362, 0.4997)


def test_one_class_leaves_auc_and_sensitivity_undefined():
    ours = score(np.zeros(3, int), np.full((3, 2), [0.9, 0.1]), positive=1)
    assert [math.isnan(ours[name]) for name in ("auc", "sensitivity", "accuracy")] == [1, 1, 0]


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("sharpness", [0.05, 1, 8, 60])
def test_added_tallies_give_the_pooled_metrics(classes, sharpness):
    labels, probabilities = problem(1, classes, sharpness=sharpness)
    parts = [
        counted(labels[rows], probabilities[rows]) for rows in np.split(np.arange(300), [20, 170])
    ]
    pooled = from_counts(
        {key: sum(p[key].astype(float) for p in parts) for key in parts[0]}, classes
    )
    exact = score(labels, probabilities)
    # Within a bin of the histogram, the order is lost, which weighs most at one end of the curve.
    slack = {"average_precision": 0.02, "sensitivity_at_specificity": 0.04}
    for name, value in pooled.items():
        assert value == pytest.approx(exact[name], abs=slack.get(name, 0.002)), name


@pytest.mark.parametrize(("sharpness", "bias"), [(1, 0), (30, 0), (120, 0), (10, 80), (0.5, -12)])
def test_both_aucs_follow_the_logits_of_an_overconfident_model(sharpness, bias):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=400)
    logits = (rng.normal(size=400) + labels) * sharpness + bias
    probabilities = softmax(np.column_stack([0 * logits, logits]), axis=1)
    exact = reference.roc_auc_score(labels, logits)
    assert score(labels, probabilities)["auc"] == pytest.approx(exact)
    assert from_counts(counted(labels, probabilities))["auc"] == pytest.approx(exact, abs=0.002)


def table_of(labels, probabilities, groups):
    columns = {"label": labels.astype(str), "group": groups}
    return pd.DataFrame(columns | {"p_0": probabilities[:, 0], "p_1": probabilities[:, 1]})


def test_the_accuracy_interval_is_near_the_binomial_one():
    rows = table_of(*problem(0, 2, count=1000), groups=np.arange(1000))
    accuracy = estimate(rows, Classes(("0", "1")), 2000)["accuracy"]
    half = 1.96 * math.sqrt(accuracy.value * (1 - accuracy.value) / 1000)
    assert accuracy.interval == pytest.approx(
        (accuracy.value - half, accuracy.value + half), abs=0.003
    )


def test_more_images_of_the_same_patients_do_not_narrow_the_interval():
    rows = table_of(*problem(0, 2, count=60), groups=np.arange(60))
    once, tenfold = (
        estimate(pd.concat([rows] * n), Classes(("0", "1")), 200)["auc"] for n in (1, 10)
    )
    assert tenfold.interval == pytest.approx(once.interval)
    assert (tenfold - once).interval == pytest.approx((0, 0))
