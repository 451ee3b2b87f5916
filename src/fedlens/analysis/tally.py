"""A site's validation results as counts. Added over sites, they give the pooled metrics."""

from collections.abc import Mapping

import numpy as np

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


def tally_shapes(classes: int) -> dict[str, tuple[int, ...]]:
    histogram = (len(ranked_classes(classes)), 2, BINS)
    return {"confusion": (classes, classes), "loss": (), "histogram": histogram}


def tally(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    classes = probabilities.shape[1]
    confusion = np.zeros((classes, classes), np.int64)
    np.add.at(confusion, (labels, probabilities.argmax(axis=1)), 1)
    histogram = np.zeros(tally_shapes(classes)["histogram"], np.min_scalar_type(len(labels)))
    for counts, column in zip(histogram, ranked_classes(classes), strict=True):
        places = np.arcsinh(log_odds(probabilities, column)) / _REACH
        bins = ((places + 1) / 2 * BINS).astype(int).clip(0, BINS - 1)
        np.add.at(counts, ((labels == column).astype(int), bins), 1)
    loss = np.array(losses(labels, probabilities).sum())
    return {"confusion": confusion, "loss": loss, "histogram": histogram}


def tally_metrics(total: Mapping[str, np.ndarray]) -> dict[str, float]:
    histogram = total["histogram"].astype(np.float64)
    metrics = {
        "auc": defined_mean(auc_from_counts(histogram[:, 0], histogram[:, 1]), axis=0),
        **confusion_metrics(total["confusion"], positive=None),
        "loss": total["loss"] / total["confusion"].sum(),
    }
    return {name: float(metrics[name]) for name in ROUND_METRICS}
