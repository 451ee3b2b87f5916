"""Standardising frozen features by the federation's own mean and variance: one `sum`."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedlens.models.checkpoint import (
    FEATURE_MEAN,
    FEATURE_SCALE,
    LESION_HEAD,
    OUTLINE_CUT,
    Arrays,
    Checkpoint,
)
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


def standardize(sites: Sites, start: Checkpoint, frozen: Iterable[slice]) -> Checkpoint:
    """`frozen` has the columns of each kind of frozen feature; the others stay as they are."""
    shape = start.constants[FEATURE_MEAN].shape
    lesion_heads = lesion_heads_in(start.constants)
    expects = {WEIGHT: (), "first": shape, "second": shape}
    task = Task("moments", lesion_heads, expects=expects, fine=True)
    total = sites.sum(task).arrays
    mean, scale = np.zeros(shape, np.float32), np.ones(shape, np.float32)
    for columns in frozen:
        mean[columns] = first = total["first"][columns] / total[WEIGHT]
        variance = (total["second"][columns] / total[WEIGHT] - np.square(first)).clip(0)
        scale[columns] = np.sqrt(variance + VARIANCE_FLOOR * variance.mean())
    fitted = {FEATURE_MEAN: mean, FEATURE_SCALE: np.where(scale, scale, 1)}
    return replace(start, constants=fitted | lesion_heads)


def centre_privately(sites: Sites, start: Checkpoint, frozen: Iterable[slice]) -> Checkpoint:
    """Under DP, the sites send a noisy sum and a public scale, and no variance."""
    shape = start.constants[FEATURE_MEAN].shape
    expects = {WEIGHT: (), "first": shape, "log_scale": shape, "noise": ()}
    lesion_heads = lesion_heads_in(start.constants)
    total = sites.sum(Task("moments", lesion_heads, expects=expects)).arrays
    mean, scale = np.zeros(shape, np.float32), np.ones(shape, np.float32)
    for columns in frozen:
        first = total["first"][columns]
        # James and Stein's shrinkage: at small sites, most of this sum is noise.
        trust = max(0, 1 - total["noise"] / np.square(first).mean())
        scale[columns] = np.exp(total["log_scale"][columns] / total[WEIGHT])
        mean[columns] = trust * first / total[WEIGHT] * scale[columns]
    return replace(start, constants={FEATURE_MEAN: mean, FEATURE_SCALE: scale} | lesion_heads)


def lesion_heads_in(arrays: Arrays) -> Arrays:
    return {
        key: array for key, array in arrays.items() if key.endswith((*LESION_HEAD, OUTLINE_CUT))
    }
