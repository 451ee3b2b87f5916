"""A site's validation results as counts, which add up to the pooled metrics.

A real site keeps each count over a least number of groups, by joining neighbouring bins.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from fedlens.metrics.classification import (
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


def validation_shapes(classes: int) -> dict[str, tuple[int, ...]]:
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


def validation_counts(
    labels: np.ndarray, probabilities: np.ndarray, coarsening: Coarsening | None = None
) -> dict[str, np.ndarray]:
    classes = probabilities.shape[1]
    return {
        "confusion": confusion_of(labels, probabilities.argmax(axis=1), classes),
        "loss": np.array(losses(labels, probabilities).sum()),
        "histogram": histograms(labels, probabilities, ranked_classes(classes), coarsening),
    }


def validation_metrics(total: Mapping[str, np.ndarray]) -> dict[str, float]:
    histogram = total["histogram"].astype(np.float64)
    metrics = {
        "auc": defined_mean(auc_from_counts(histogram[:, 0], histogram[:, 1]), axis=0),
        **confusion_metrics(total["confusion"], positive=None),
        "loss": total["loss"] / total["confusion"].sum(),
    }
    return {name: float(metrics[name]) for name in ROUND_METRICS}


def reportable(rows: pd.DataFrame, least: int) -> pd.DataFrame:
    """Without the held-out images of a class that has too few groups in their split."""
    groups = rows.groupby(["split", "label"])["group"].transform("nunique")
    return rows[(groups >= least) | (rows["split"] == "train")]


def rounded(values: np.ndarray, bits: int) -> np.ndarray:
    """Many exact values of a loss, at different scales, would give the logits away."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2**bits), exponents - bits))


def cells(bins: np.ndarray, groups: np.ndarray, least: int) -> Iterator[np.ndarray]:
    """The rows of neighbouring bins, joined until they hold enough groups, from the lowest up."""
    order = np.argsort(bins, kind="stable")
    edges, seen = [0], set()
    for place, row in enumerate(order, 1):
        seen.add(groups[row])
        if len(seen) >= least and (place == len(order) or bins[order[place]] != bins[row]):
            edges.append(place)
            seen = set()
    # The last cell takes what is left over. With too few groups for one cell there is none.
    return iter(np.split(order, edges[1:-1]) if edges[1:] else ())


def coarse_histogram(bins: np.ndarray, groups: np.ndarray, least: int, size: int) -> np.ndarray:
    """A histogram that depends only on each cell's count and mean bin, or a lone one's spread.

    The counts are spread between the means. Left on them, the classes would overlap less than
    they do, and the AUC would come out too high.
    """
    found = [(bins[rows].mean() + 0.5, len(rows)) for rows in cells(bins, groups, least)]
    if not found:
        return np.zeros(size)
    means, counts = np.array(found).T
    # A lone cell has no neighbour to go by, and is spread evenly with its own deviation.
    reach = np.ptp(means) / (len(means) - 1) if len(means) > 1 else max(3**0.5 * bins.std(), 0.5)
    places = [max(means[0] - reach, 0), *means, min(means[-1] + reach, size)]
    below = [0, *(counts.cumsum() - counts / 2), counts.sum()]
    return np.diff(np.interp(np.arange(size + 1), places, below))
