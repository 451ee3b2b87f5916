"""Classification metrics from counts, so that sites' sums and bootstrap weights both fit.

A metric that is undefined, such as AUC with one class, is NaN.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fedlens.params.evaluate import DEFAULT_SPECIFICITY
from fedlens.targets.metric import Cases


def auc_from_counts(negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """AUC from the count of each class at each score, ascending along the last axis."""
    below = negatives.cumsum(axis=-1) - negatives / 2
    return ratio((positives * below).sum(axis=-1), positives.sum(-1) * negatives.sum(-1))


def ranking_metrics(
    negatives: np.ndarray, positives: np.ndarray, specificity: float
) -> dict[str, np.ndarray]:
    """Return the average precision and the best sensitivity at a specificity, from such counts."""
    false, true = (counts[..., ::-1].cumsum(axis=-1) for counts in (negatives, positives))
    others, cases = negatives.sum(axis=-1), positives.sum(axis=-1)
    precision = (positives[..., ::-1] * true / np.maximum(true + false, 1e-300)).sum(axis=-1)
    is_specific = false <= (1 - specificity + 1e-9) * others[..., None]
    return {
        "average_precision": ratio(precision, cases * (others > 0)),
        "sensitivity_at_specificity": ratio(
            (true * is_specific).max(axis=-1, initial=0), cases * (others > 0)
        ),
    }


def counts_by_score(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Return the weight of the negatives and of the positives at each distinct score, ascending."""
    order = np.argsort(scores)
    _, ties = np.unique(scores[order], return_index=True)
    members = (~is_positive[order], is_positive[order])
    return [np.add.reduceat(weights[:, order] * member, ties, axis=1) for member in members]


def ranked_classes(classes: int, positive: int | None = None) -> list[int]:
    """Return the classes whose one-against-the-rest figures are averaged: of two, only one."""
    return [1 if positive is None else positive] if classes == 2 else list(range(classes))


def defined_mean(values: np.ndarray, axis: int) -> np.ndarray:
    return ratio(np.nansum(values, axis=axis), (~np.isnan(values)).sum(axis=axis))


def confusion_of(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1)


def confusion_metrics(
    confusion: np.ndarray,
    positive: int | None,
    has_class: np.ndarray | None = None,
    is_ordered: bool = False,
) -> dict[str, np.ndarray]:
    """Return the metrics of a confusion matrix, or of a stack of them.

    The last two axes of `confusion` are the true and the predicted class.

    `has_class` names the classes of the whole sample, of which a resample may miss a rare one.
    """
    hits = np.diagonal(confusion, axis1=-2, axis2=-1)
    true, predicted = confusion.sum(axis=-1), confusion.sum(axis=-2)
    total = true.sum(axis=-1)
    present = np.where(true > 0 if has_class is None else has_class, 1, np.nan)
    f1 = ratio(2 * hits, true + predicted)
    # A mean is over the classes that these cases have. One that is never predicted counts as 0.
    metrics = {
        "accuracy": ratio(hits.sum(axis=-1), total),
        "f1_macro": defined_mean(np.nan_to_num(f1) * present, axis=-1),
        "f1_weighted": ratio(np.nansum(f1 * true, axis=-1), total),
        "precision_macro": defined_mean(np.nan_to_num(ratio(hits, predicted)) * present, axis=-1),
        "recall_macro": defined_mean(ratio(hits, true), axis=-1),
    }
    metrics["balanced_accuracy"] = metrics["recall_macro"]
    steps = np.abs(np.subtract.outer(*[np.arange(confusion.shape[-1])] * 2))
    cost, by_chance = (
        steps**2 if is_ordered else steps > 0,
        true[..., None] * predicted[..., None, :],
    )
    observed, expected = ((counts * cost).sum(axis=(-2, -1)) for counts in (confusion, by_chance))
    metrics["kappa"] = 1 - ratio(observed * total, expected)
    if is_ordered:
        metrics["mae"] = ratio((confusion * steps).sum(axis=(-2, -1)), total)
    if positive is not None:
        detected, cases, alarms = (counts[..., positive] for counts in (hits, true, predicted))
        cleared = total - cases - (alarms - detected)
        metrics |= {
            "sensitivity": ratio(detected, cases),
            "specificity": ratio(cleared, total - cases),
            "ppv": ratio(detected, alarms),
            "npv": ratio(cleared, total - alarms),
            "f1": f1[..., positive],
        }
    return metrics


def log_odds(probabilities: np.ndarray, column: int) -> np.ndarray:
    """Return one class's log odds against the rest.

    Where a probability has rounded to 1, the other classes' still tell images apart.
    """
    of_class, rest = probabilities[:, column], np.delete(probabilities, column, axis=1).sum(axis=1)
    rest = np.where(of_class < 0.999, 1 - of_class, rest)  # Equal probabilities stay tied.
    return np.log(of_class.clip(1e-300)) - np.log(rest.clip(1e-300))


def losses(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-300))


def weighted_ranking(
    labels: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    strata: Sequence[np.ndarray] | None = None,
    positive: int | None = None,
    specificity: float | None = None,
) -> dict[str, np.ndarray]:
    """Return the AUC and, given a `specificity`, the `ranking_metrics`.

    They rank only cases that share a stratum, such as a site or a fold.
    """
    by_class = []
    for column in ranked_classes(probabilities.shape[1], positive):
        scores = log_odds(probabilities, column)
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, len(weights))))
        for rows in strata or [np.arange(len(labels))]:
            others, hits = counts_by_score(labels[rows] == column, scores[rows], weights[:, rows])
            wins = (hits * (others.cumsum(axis=1) - others / 2)).sum(axis=1)
            sums["auc"] += [wins, (pairs := others.sum(axis=1) * hits.sum(axis=1))]
            more = ranking_metrics(others, hits, specificity) if specificity else {}
            for name, values in more.items():
                cases = hits.sum(axis=1) * (pairs > 0)
                sums[name] += [np.nan_to_num(values) * cases, cases]
        by_class.append({name: ratio(*pair) for name, pair in sums.items()})
    return mean_by_name(by_class)


def mean_by_name(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Average each metric over the classes or findings for which it is defined."""
    return {name: defined_mean(np.array([one[name] for one in parts]), axis=0) for name in parts[0]}


def weighted_auc(
    labels: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    strata: Sequence[np.ndarray] | None = None,
) -> np.ndarray:
    return weighted_ranking(labels, probabilities, weights, strata)["auc"]


def auc_of(labels: np.ndarray, probabilities: np.ndarray) -> float:
    return float(weighted_auc(labels, probabilities, np.ones((1, len(labels))))[0])


def weighted_metrics(
    cases: Cases,
    weights: np.ndarray,
    strata: Sequence[np.ndarray] | None = None,
    specificity: float = DEFAULT_SPECIFICITY,
    is_ordered: bool = False,
) -> dict[str, np.ndarray]:
    """Return every metric for each row of `weights`, which says how often each case counts."""
    labels, probabilities, predicted, positive = cases
    classes = probabilities.shape[1]
    cell = labels * classes + predicted
    confusion = np.stack([np.bincount(cell, row, classes**2) for row in weights])
    has_class = np.bincount(labels, minlength=classes) > 0
    return {
        **weighted_ranking(labels, probabilities, weights, strata, positive, specificity),
        **confusion_metrics(
            confusion.reshape(-1, classes, classes), positive, has_class, is_ordered
        ),
        "loss": ratio(weights @ losses(labels, probabilities), weights.sum(axis=1)),
    }


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom == 0, np.nan, bottom)
