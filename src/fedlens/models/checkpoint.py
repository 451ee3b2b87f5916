"""The part of a model that a federation changes, as plain arrays."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]

HEAD_WEIGHT, HEAD_BIAS = "head.weight", "head.bias"
FEATURE_MEAN, FEATURE_SCALE = "head.feature_mean", "head.feature_scale"
LESION_HEAD = ("lesion_weight", "lesion_bias")
OUTLINE_CUT = "outline_cut"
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
        """These values at the cut of `untrained`, which supplies newly unfrozen layers."""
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
