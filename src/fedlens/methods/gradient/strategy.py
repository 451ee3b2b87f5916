"""A strategy is a local objective and a server step. Left as they are here, they make FedAvg."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from fedlens.federation.sites import Sites, Total
from fedlens.federation.statistic import Statistic
from fedlens.methods.gradient.loss import CaseLosses, case_losses
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params, base
from fedlens.params.train import Train
from fedlens.targets.questions import YES_OR_NO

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
    loss: CaseLosses = field(default=case_losses(YES_OR_NO, Train()))
    """By default, cross-entropy."""

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that train, by name."""
        return self.network.trainable()

    @cached_property
    def start(self) -> dict[str, Tensor]:
        """Copies of their values, and of the buffers, as the round began."""
        device = self.network.device
        return {key: torch.tensor(array, device=device) for key, array in self.start_arrays.items()}

    def gradient(self, name: str) -> Tensor:
        """Return a parameter's gradient, to change in place; zero where the loss has none."""
        parameter = self.parameters[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad


@dataclass
class Batch:
    local: LocalRound
    activations: Sequence[Tensor]
    """The output of each branch's frozen layers, and then any covariates."""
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
        """Each case's loss, times the weight of its class."""
        return self.local.loss(self.logits, self.labels, self.local.class_weights)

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


class Strategy:
    """A local objective and a server step. Whatever a subclass leaves out is FedAvg's.

    Name your subclass in `train.strategy`, as `module:Class`. The server has one instance for the
    run, and a site makes a new one for each round. docs/extending.md lists what to override.

    Args:
        options: An instance of the class's `Options`, made from `train.options`.

    Examples:
        >>> import fedlens
        >>> class HalfSteps(fedlens.Strategy):
        ...     def server_step(self, parameters, mean_change):
        ...         return {key: old + mean_change[key] / 2 for key, old in parameters.items()}
        >>> HalfSteps(HalfSteps.Options()).server_step({"w": 1.0}, {"w": 4.0})
        {'w': 3.0}
    """

    Options: ClassVar[type[base.Options]] = base.Options
    pools_data: ClassVar[bool] = False
    """Whether one node holds every training image, which only a simulation can arrange."""
    trains_alone: ClassVar[bool] = False
    """Whether each site is a federation of its own."""
    personalizes: ClassVar[bool] = False
    """Whether each site ends with a model of its own, beside the shared one."""
    at_a_site: ClassVar[str] = ""
    """What each site did for itself, for the methods paragraph."""

    def __init__(self, options: Any) -> None:
        self.options = options
        self.state: Arrays = {}
        """What the server remembers between rounds. It is saved with each checkpoint."""
        self.notes: list[str] = []
        """What a reader of the run's metrics should know."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.options or ''})"

    def check(self, params: Params, network: "Network") -> None:
        """Refuse the network before training, or add a note. It is at its least frozen."""

    def kept_at_site(self, network: "Network") -> set[str]:
        """Return the keys of the state dict that each site trains for itself, and never sends."""
        return set()

    # At a site.

    @property
    def local_lr_factor(self) -> float:
        return 1.0

    def objective(self, batch: Batch) -> Tensor:
        return batch.losses.mean()

    def adjust_gradients(self, local: LocalRound) -> None:
        """Change the gradients, between the backward pass and the optimiser's step."""

    def own_rule(self) -> LocalRule | None:
        """Return how a site trains its own model, after its part of each round."""
        return None

    def finish(self, local: LocalRound) -> Arrays:
        """Return arrays with the names and shapes of `broadcast`, after the last step."""
        return {}

    # At the server.

    def broadcast(self, parameters: Arrays) -> Arrays:
        """Return arrays that go to the sites beside the model."""
        return {}

    def absorb(self, mean: Arrays, share: float) -> None:
        """Take the mean `finish`, and the share of all weight that took part."""

    def combine(self, sites: Sites, task: Statistic) -> Total:
        """Return the sites' weighted updates as one, which is then divided by its `WEIGHT`."""
        return sites.sum(task)

    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        """Return new parameters, from the weighted mean of the sites' changes."""
        return {key: value + mean_change[key] for key, value in parameters.items()}
