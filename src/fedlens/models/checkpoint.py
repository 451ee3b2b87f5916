"""The part of a model that a federation changes, as plain arrays."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]

HEAD_WEIGHT, HEAD_BIAS = "head.weight", "head.bias"
FEATURE_MEAN, FEATURE_SCALE = "head.feature_mean", "head.feature_scale"
LESION_HEAD = ("lesion_weight", "lesion_bias")
OUTLINE_CUT, POOLS_BY_MAX = "outline_cut", "pools_by_max"
CLASS_COUNTS = "federation/class_counts"
"""The training images of each class at all sites, where the classes are balanced by them."""


@dataclass(frozen=True)
class Checkpoint:
    parameters: Arrays
    """What an optimiser steps."""
    buffers: Arrays
    """BatchNorm statistics of the trainable layers: averaged, never stepped."""
    constants: Arrays
    """The features' mean and scale, the lesion head, and layers that are frozen again."""

    @property
    def arrays(self) -> Arrays:
        return self.parameters | self.buffers | self.constants

    def without(self, keys: Container[str]) -> "Checkpoint":
        parts = (self.parameters, self.buffers, self.constants)
        return Checkpoint(*({k: v for k, v in part.items() if k not in keys} for part in parts))

    def in_stage(self, untrained: "Checkpoint") -> "Checkpoint":
        """Return these values at the cut of `untrained`, which supplies newly unfrozen layers."""
        values = untrained.arrays | self.arrays
        parameters = {key: values.pop(key) for key in untrained.parameters}
        buffers = {key: values.pop(key) for key in untrained.buffers}
        return Checkpoint(parameters, buffers, values)


def all_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{key}": array for key, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Undoes `prefixed`, and leaves the other arrays out."""
    start = f"{prefix}/"
    return {key.removeprefix(start): a for key, a in arrays.items() if key.startswith(start)}


def lesion_heads_in(arrays: Arrays) -> Arrays:
    return {
        key: array for key, array in arrays.items() if key.endswith((*LESION_HEAD, OUTLINE_CUT))
    }


def feature_settings_in(arrays: Arrays) -> Arrays:
    """Return all that was fitted and that the features depend on."""
    return lesion_heads_in(arrays) | {key: a for key, a in arrays.items() if key == POOLS_BY_MAX}


HEAD_KEYS = (HEAD_WEIGHT, HEAD_BIAS, FEATURE_MEAN, FEATURE_SCALE)
RegressionBatch = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Head inputs, what `Target.as_outputs` gives, and the cases' weights."""


def raw_head(arrays: Arrays) -> np.ndarray:
    """Return a model's head as (width + 1, classes), without its standardisation."""
    weights = arrays[HEAD_WEIGHT].T.astype(np.float64) / arrays[FEATURE_SCALE][:, None]
    return np.vstack([weights, arrays[HEAD_BIAS] - arrays[FEATURE_MEAN] @ weights])


def is_standardized(arrays: Arrays) -> bool:
    """Return whether these arrays hold a mean or a scale of features."""
    mean, scale = arrays.get(FEATURE_MEAN, 0), arrays.get(FEATURE_SCALE, 1)
    return bool(np.any(mean) or np.any(scale != 1))


def with_raw_head(arrays: Arrays, shared: Arrays | None = None) -> Arrays:
    """Take the standardisation into any linear head in `arrays`, which may overlay `shared`.

    The features' exact mean and scale would tell who trained, so a stored head has them multiplied
    into its weights, which gives the same logits.
    """
    whole = (shared or {}) | arrays
    if arrays.keys().isdisjoint(HEAD_KEYS) or HEAD_WEIGHT not in whole:
        return arrays
    head = raw_head(whole).astype(np.float32)
    plain = (head[:-1].T, head[-1], np.zeros_like(head[:-1, 0]), np.ones_like(head[:-1, 0]))
    return arrays | dict(zip(HEAD_KEYS, plain, strict=True))


def head_arrays(head: np.ndarray) -> Arrays:
    """Return a layer's arrays from (width + 1, classes), whose last row is the bias."""
    return {
        HEAD_WEIGHT: head[:-1].T.astype(np.float32, order="C"),
        HEAD_BIAS: head[-1].astype(np.float32),
    }


def head_inputs(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Return features as the head's weights meet them, with a 1 for its bias."""
    standardized = (features.astype(np.float64) - arrays[FEATURE_MEAN]) / arrays[FEATURE_SCALE]
    return np.column_stack([standardized, np.ones(len(features))])
