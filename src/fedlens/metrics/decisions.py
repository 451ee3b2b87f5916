"""From probabilities to a class."""

import math

import numpy as np

from fedlens.metrics.validation_counts import BINS, probability_at


def decide(probabilities: np.ndarray, positive: int | None, threshold: float | None) -> np.ndarray:
    """The positive class from its threshold on, and otherwise the most probable."""
    if threshold is None or positive is None:
        return probabilities.argmax(axis=1)
    others = np.where(np.arange(probabilities.shape[1]) == positive, -1, probabilities)
    return np.where(probabilities[:, positive] >= threshold, positive, others.argmax(axis=1))


def threshold_from(histogram: np.ndarray, sensitivity: float) -> float:
    """As `threshold_for`, from the positive class's histogram."""
    from_top = histogram[1, ::-1].cumsum()
    needed = math.ceil(round(sensitivity * round(from_top[-1]), 9))
    last = BINS - 1 - int(np.searchsorted(from_top, min(needed, from_top[-1]) - 1e-3))
    lower = np.flatnonzero(histogram[:, :last].sum(axis=0) > 0)
    return (probability_at(last) + (probability_at(lower[-1] + 1) if len(lower) else 0)) / 2
