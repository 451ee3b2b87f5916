"""The weight of each class in the loss."""

from collections.abc import Sequence

import numpy as np

from fedlens.params.train import Train


def balanced(counts: np.ndarray) -> np.ndarray:
    """Weights that give each class present the same total, and average 1 over the images."""
    return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))


def site_class_weights(
    settings: Train,
    classes: Sequence[str],
    counts: np.ndarray,
    federation_counts: np.ndarray | None,
) -> np.ndarray | None:
    if isinstance(settings.class_weights, dict):
        return np.array([settings.class_weights.get(name, 1.0) for name in classes])
    if settings.class_weights == "none":
        return None
    return balanced(counts if federation_counts is None else federation_counts)
