"""Classification metrics from counts, so that sites' sums and bootstrap weights both fit.

A metric that is undefined, such as AUC with one class, is NaN.
"""

from collections.abc import Sequence

import numpy as np

METRIC_NAMES = {
    "auc_within_sites": "AUC within sites",
    "auc": "AUC",
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "f1": "F1",
    "f1_macro": "macro F1",
    "f1_weighted": "weighted F1",
    "precision_macro": "macro precision",
    "recall_macro": "macro recall",
    "loss": "loss",
    "ece": "ECE",
    "brier": "Brier score",
}
ROUND_METRICS = ("auc", "accuracy", "f1_macro", "f1_weighted", "loss")
"""Those that are followed from round to round."""


def metric_name(key: str) -> str:
    """Return a metric's name in a table, also for one of the user's own."""
    return METRIC_NAMES.get(key, key.replace("_", " "))


def auc_from_counts(negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """AUC from the count of each class at each score, ascending along the last axis."""
    below = negatives.cumsum(axis=-1) - negatives / 2
    return ratio((positives * below).sum(axis=-1), positives.sum(-1) * negatives.sum(-1))


def counts_by_score(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Return the weight of the negatives and of the positives at each distinct score, ascending."""
    order = np.argsort(scores)
    _, ties = np.unique(scores[order], return_index=True)
    members = (~is_positive[order], is_positive[order])
    return [np.add.reduceat(weights[:, order] * member, ties, axis=1) for member in members]


def ranked_classes(classes: int) -> list[int]:
    """Return the classes whose one-against-the-rest AUCs are averaged.

    With two, both are the same.
    """
    return [1] if classes == 2 else list(range(classes))


def defined_mean(values: np.ndarray, axis: int) -> np.ndarray:
    return ratio(np.nansum(values, axis=axis), (~np.isnan(values)).sum(axis=axis))


def confusion_of(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1)


def confusion_metrics(
    confusion: np.ndarray, positive: int | None, has_class: np.ndarray | None = None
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


def weighted_auc(
    labels: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    strata: Sequence[np.ndarray] | None = None,
) -> np.ndarray:
    """Return the AUC over the pairs that share a stratum, such as a site or a fold."""
    aucs = []
    for column in ranked_classes(probabilities.shape[1]):
        scores, (wins, pairs) = log_odds(probabilities, column), np.zeros((2, len(weights)))
        for rows in strata or [np.arange(len(labels))]:
            others, hits = counts_by_score(labels[rows] == column, scores[rows], weights[:, rows])
            wins += (hits * (others.cumsum(axis=1) - others / 2)).sum(axis=1)
            pairs += others.sum(axis=1) * hits.sum(axis=1)
        aucs.append(ratio(wins, pairs))
    return defined_mean(np.array(aucs), axis=0)


def weighted_metrics(
    labels: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
    positive: int | None,
    predicted: np.ndarray | None = None,
    strata: Sequence[np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Return every metric for each row of `weights`, which says how often each image counts."""
    classes = probabilities.shape[1]
    cell = labels * classes + (probabilities.argmax(axis=1) if predicted is None else predicted)
    confusion = np.stack([np.bincount(cell, row, classes**2) for row in weights])
    has_class = np.bincount(labels, minlength=classes) > 0
    return {
        "auc": weighted_auc(labels, probabilities, weights, strata),
        **confusion_metrics(confusion.reshape(-1, classes, classes), positive, has_class),
        "loss": ratio(weights @ losses(labels, probabilities), weights.sum(axis=1)),
    }


def score(
    labels: np.ndarray,
    probabilities: np.ndarray,
    positive: int | None = None,
    strata: Sequence[np.ndarray] | None = None,
) -> dict[str, float]:
    weights = np.ones((1, len(labels)))
    metrics = weighted_metrics(labels, probabilities, weights, positive, strata=strata)
    return {name: float(values[0]) for name, values in metrics.items()}


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom == 0, np.nan, bottom)
