"""A site's validation results as counts. Added over sites, they give the pooled metrics."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fedlens.analysis.coarse import coarse_histogram
from fedlens.analysis.metrics import (
    ROUND_METRICS,
    auc_from_counts,
    confusion_metrics,
    defined_mean,
    log_odds,
    losses,
    ranked_classes,
)

# Even in asinh(log-odds): fine near the decision, and still apart for overconfident models.
BINS = 4096
_REACH = np.arcsinh(700.0)


class Coarsening(NamedTuple):
    groups: np.ndarray
    """Of each row."""
    least: int


def tally_shapes(classes: int) -> dict[str, tuple[int, ...]]:
    histogram = (len(ranked_classes(classes)), 2, BINS)
    return {"confusion": (classes, classes), "loss": (), "histogram": histogram}


def score_bins(probabilities: np.ndarray, column: int) -> np.ndarray:
    places = np.arcsinh(log_odds(probabilities, column)) / _REACH
    return ((places + 1) / 2 * BINS).astype(int).clip(0, BINS - 1)


def probability_at(edge: int) -> float:
    """Where the bin of this number begins."""
    return float(expit(np.sinh((2 * edge / BINS - 1) * _REACH)))


def histograms(
    labels: np.ndarray,
    probabilities: np.ndarray,
    columns: Iterable[int],
    coarsening: Coarsening | None,
) -> np.ndarray:
    """For each class, the scores of the other classes' images and of its own."""

    def counted(bins: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        if coarsening:
            return coarse_histogram(bins[chosen], coarsening.groups[chosen], coarsening.least, BINS)
        return np.bincount(bins[chosen], minlength=BINS)

    binned = ((score_bins(probabilities, column), labels == column) for column in columns)
    counts = np.array([[counted(bins, ~own), counted(bins, own)] for bins, own in binned])
    return counts.astype(np.float32 if coarsening else np.min_scalar_type(len(labels)))


def confusion_of(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1)


def tally(
    labels: np.ndarray, probabilities: np.ndarray, coarsening: Coarsening | None = None
) -> dict[str, np.ndarray]:
    classes = probabilities.shape[1]
    return {
        "confusion": confusion_of(labels, probabilities.argmax(axis=1), classes),
        "loss": np.array(losses(labels, probabilities).sum()),
        "histogram": histograms(labels, probabilities, ranked_classes(classes), coarsening),
    }


def tally_metrics(total: Mapping[str, np.ndarray]) -> dict[str, float]:
    histogram = total["histogram"].astype(np.float64)
    metrics = {
        "auc": defined_mean(auc_from_counts(histogram[:, 0], histogram[:, 1]), axis=0),
        **confusion_metrics(total["confusion"], positive=None),
        "loss": total["loss"] / total["confusion"].sum(),
    }
    return {name: float(metrics[name]) for name in ROUND_METRICS}
