"""Standardising frozen features by the federation's own mean and variance: one `sum`."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedlens.models.checkpoint import FEATURE_MEAN, FEATURE_SCALE, Arrays, Checkpoint
from fedlens.strategies.protocol import WEIGHT, Sites, Task

# As a share of the mean variance. A feature that is nearly constant in training would
# otherwise be blown up wherever it does fire.
VARIANCE_FLOOR = 0.01


def feature_moments(batches: Iterable[np.ndarray]) -> Arrays:
    """A site's part of the sum."""
    count, first, second = 0, np.zeros(()), np.zeros(())
    for batch in batches:
        features = batch.astype(np.float64)
        count += len(features)
        first, second = first + features.sum(axis=0), second + np.square(features).sum(axis=0)
    return {WEIGHT: np.array(count), "first": first, "second": second}


def standardize(sites: Sites, start: Checkpoint) -> Checkpoint:
    shape = start.statistics[FEATURE_MEAN].shape
    task = Task("moments", expects={WEIGHT: (), "first": shape, "second": shape})
    total = sites.sum(task).arrays
    mean = total["first"] / total[WEIGHT]
    variance = (total["second"] / total[WEIGHT] - np.square(mean)).clip(0)
    scale = np.sqrt(variance + VARIANCE_FLOOR * variance.mean()).astype(np.float32)
    statistics = {FEATURE_MEAN: mean.astype(np.float32), FEATURE_SCALE: np.where(scale, scale, 1)}
    return replace(start, statistics=statistics)
