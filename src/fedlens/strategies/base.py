"""A strategy is a local objective and a server step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedlens.models.checkpoint import Arrays, Checkpoint
from fedlens.params.schema import Train
from fedlens.strategies.protocol import WEIGHT, Report, Sites, Task

if TYPE_CHECKING:
    from fedlens.models.network import Network


class Strategy(ABC):
    pools_data: ClassVar[bool] = False
    """Whether one node holds every training image, which only a simulation can arrange."""
    trains_alone: ClassVar[bool] = False
    """Whether each site is a federation of its own."""

    def __init__(self, settings: Train) -> None:
        self.settings = settings

    def objective(
        self, network: "Network", activations: Sequence[Tensor], labels: Tensor
    ) -> Tensor:
        """At a site: the loss of one batch."""
        logits = network.head(network.features(activations))
        return torch.nn.functional.cross_entropy(logits, labels)

    @abstractmethod
    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        """At the server: new parameters, from the weighted mean of the sites' changes."""

    def run_round(
        self, sites: Sites, start: Checkpoint, round_number: int
    ) -> tuple[Checkpoint, dict[str, Report]]:
        shapes = {key: array.shape for key, array in (start.parameters | start.buffers).items()}
        total = sites.sum(
            Task("train", start.arrays, {"round": round_number}, expects=shapes | {WEIGHT: ()})
        )
        mean = {key: total.arrays[key] / total.arrays[WEIGHT] for key in shapes}
        stepped = self.server_step(start.parameters, {key: mean[key] for key in start.parameters})
        parameters = {key: _like(old, stepped[key]) for key, old in start.parameters.items()}
        buffers = {key: _like(old, mean[key]) for key, old in start.buffers.items()}
        return replace(start, parameters=parameters, buffers=buffers), total.reports


def weighted_update(start: Arrays, trained: Checkpoint, weight: int) -> Arrays:
    """A site's part of the sum that `run_round` asks for.

    Buffers go as values, not changes: a rounded change could make a small variance negative.
    """
    changes = {key: new - start[key] for key, new in trained.parameters.items()}
    weighted = {
        key: np.asarray(array * weight) for key, array in (changes | trained.buffers).items()
    }
    return weighted | {WEIGHT: np.array(weight)}


def _like(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Keeps the dtype: BatchNorm's counter is an integer scalar."""
    return np.asarray(new if old.dtype.kind == "f" else np.rint(new), dtype=old.dtype)
