"""What a strategy sees at a site: the round, and each batch in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from fedlens.models.checkpoint import Arrays

if TYPE_CHECKING:
    from fedlens.models.network import Network


@dataclass
class LocalRound:
    network: "Network"
    start_arrays: Arrays
    """The trainable parameters and buffers as the round began."""
    class_weights: Tensor | None = None
    received: Arrays = field(default_factory=dict)
    """What the strategy's `broadcast` gave."""
    memory: Arrays = field(default_factory=dict)
    """What this site keeps on disk from round to round."""

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that train, by name."""
        return self.network.trainable()

    @cached_property
    def start(self) -> dict[str, Tensor]:
        """Copies of their values, and of the buffers, as the round began."""
        device = self.network.device
        return {key: torch.tensor(array, device=device) for key, array in self.start_arrays.items()}

    def gradient(self, name: str) -> Tensor:
        """A parameter's gradient, to change in place; zero where the loss did not reach it."""
        parameter = self.parameters[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad


@dataclass
class Batch:
    local: LocalRound
    activations: Sequence[Tensor]
    """The output of each branch's frozen layers."""
    labels: Tensor

    @cached_property
    def features(self) -> Tensor:
        """The head's input."""
        return self.local.network.features(self.activations)

    @cached_property
    def logits(self) -> Tensor:
        return self.local.network.head(self.features)

    @cached_property
    def losses(self) -> Tensor:
        """Each image's cross-entropy, times the weight of its class."""
        weights = self.local.class_weights
        return nn.functional.cross_entropy(self.logits, self.labels, weights, reduction="none")

    @cached_property
    def start_features(self) -> Tensor:
        """The features that the model gave as the round began, in eval mode, with no gradient."""
        network, was_training = self.local.network, self.local.network.training
        network.eval()
        start = {f"network.{key}": value for key, value in self.local.start.items()}
        try:
            with torch.no_grad():
                return torch.func.functional_call(_Features(network), start, (self.activations,))
        finally:
            network.train(was_training)


class _Features(nn.Module):
    def __init__(self, network: "Network") -> None:
        super().__init__()
        self.network = network

    def forward(self, activations: Sequence[Tensor]) -> Tensor:
        return self.network.features(activations)


class LocalRule(Protocol):
    """The part of a strategy that runs at a site."""

    @property
    def local_lr_factor(self) -> float: ...

    def objective(self, batch: Batch) -> Tensor: ...

    def adjust_gradients(self, local: LocalRound) -> None: ...
