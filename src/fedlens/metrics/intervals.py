"""95% percentile bootstrap intervals that resample whole groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.metrics.classification import weighted_metrics
from fedlens.seeds import generator

DECISION = "Decision"
"""A column of predicted classes. A label sheet's columns are all in lower case."""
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

    def named(self, name: str) -> dict[str, float]:
        low, high = self.interval
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference of two models' estimates on the same rows."""
        return Estimate(self.value - other.value, self.draws - other.draws)


def named(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    return {key: v for name, found in estimates.items() for key, v in found.named(name).items()}


def labels_and_probabilities(
    predictions: pd.DataFrame, classes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    labels = pd.Index(classes).get_indexer(predictions["label"])
    return labels, predictions[[f"p_{name}" for name in classes]].to_numpy()


def probability_columns(probabilities: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
    return {f"p_{name}": p for name, p in zip(classes, probabilities.T, strict=True)}


def predicted_classes(predictions: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """The most probable, unless a threshold has filled a DECISION column."""
    if DECISION in predictions:
        return pd.Index(classes).get_indexer(predictions[DECISION])
    return labels_and_probabilities(predictions, classes)[1].argmax(axis=1)


def _group_weights(group: pd.Series, resamples: int) -> Iterator[np.ndarray]:
    """How often each row counts in each resample, some resamples at a time."""
    group_of_row, groups = pd.factorize(group, sort=True)
    rng = generator("bootstrap")
    for start in range(0, resamples, _RESAMPLES_AT_ONCE):
        size = min(_RESAMPLES_AT_ONCE, resamples - start)
        counts = rng.multinomial(len(groups), np.full(len(groups), 1 / len(groups)), size)
        yield counts[:, group_of_row]


def bootstrap(
    metrics: Callable[[np.ndarray], dict[str, np.ndarray]], group: pd.Series, resamples: int
) -> dict[str, Estimate]:
    """`metrics` takes rows of weights. Resamples depend on the groups alone, so they pair up."""
    parts = [metrics(weights) for weights in _group_weights(group, resamples)]
    return {
        name: Estimate(float(values[0]), np.concatenate([part[name] for part in parts]))
        for name, values in metrics(np.ones((1, len(group)))).items()
    }


def estimate(
    predictions: pd.DataFrame, classes: Sequence[str], positive: str | None, resamples: int
) -> dict[str, Estimate]:
    """Each metric of these rows."""
    labels, probabilities = labels_and_probabilities(predictions, classes)
    index = None if positive is None else classes.index(positive)
    predicted = predicted_classes(predictions, classes)
    return bootstrap(
        lambda weights: weighted_metrics(labels, probabilities, weights, index, predicted),
        predictions["group"],
        resamples,
    )


def mean_of(values: pd.Series, group: pd.Series, resamples: int) -> Estimate:
    def mean(weights: np.ndarray) -> dict[str, np.ndarray]:
        return {"mean": weights @ values.to_numpy(float) / weights.sum(axis=1)}

    return bootstrap(mean, group, resamples)["mean"]
