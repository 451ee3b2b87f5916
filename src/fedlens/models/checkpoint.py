"""The part of a model that a federation changes, as plain arrays."""

from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]

FEATURE_MEAN = "head.feature_mean"
FEATURE_SCALE = "head.feature_scale"


@dataclass(frozen=True)
class Checkpoint:
    parameters: Arrays
    """What an optimiser steps."""
    buffers: Arrays
    """BatchNorm statistics of the trainable layers: averaged, never stepped."""
    statistics: Arrays
    """The head's feature mean and scale: set once, before the first round."""

    @property
    def arrays(self) -> Arrays:
        return self.parameters | self.buffers | self.statistics
