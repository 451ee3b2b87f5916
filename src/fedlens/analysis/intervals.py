"""95% percentile bootstrap intervals that resample whole groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.analysis.metrics import score, weighted_metrics
from fedlens.seeds import generator

_RESAMPLES_AT_ONCE = 100


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: np.ndarray
    """The metric in each resample; NaN where it is undefined."""

    @property
    def interval(self) -> tuple[float, float]:
        defined = self.draws[~np.isnan(self.draws)]
        low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
        return float(low), float(high)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference of two models' estimates on the same rows."""
        return Estimate(self.value - other.value, self.draws - other.draws)


def labels_and_probabilities(
    predictions: pd.DataFrame, classes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    labels = pd.Index(classes).get_indexer(predictions["label"])
    return labels, predictions[[f"p_{name}" for name in classes]].to_numpy()


def group_weights(group: pd.Series, resamples: int) -> Iterator[np.ndarray]:
    """How often each row counts in each resample, some resamples at a time."""
    group_of_row, groups = pd.factorize(group, sort=True)
    rng = generator("bootstrap")
    for start in range(0, resamples, _RESAMPLES_AT_ONCE):
        size = min(_RESAMPLES_AT_ONCE, resamples - start)
        counts = rng.multinomial(len(groups), np.full(len(groups), 1 / len(groups)), size)
        yield counts[:, group_of_row]


def estimate(
    predictions: pd.DataFrame, classes: Sequence[str], positive: str | None, resamples: int
) -> dict[str, Estimate]:
    """Each metric of these rows. The resamples depend on the groups alone, so they pair up."""
    labels, probabilities = labels_and_probabilities(predictions, classes)
    index = None if positive is None else classes.index(positive)
    parts = [
        weighted_metrics(labels, probabilities, weights, index)
        for weights in group_weights(predictions["group"], resamples)
    ]
    return {
        name: Estimate(value, np.concatenate([part[name] for part in parts]))
        for name, value in score(labels, probabilities, index).items()
    }
