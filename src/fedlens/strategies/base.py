"""A strategy is a local objective and a server step. Left as they are here, they make FedAvg."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from fedlens.errors import FederationError
from fedlens.models.checkpoint import Arrays, Checkpoint, all_finite, prefixed, under
from fedlens.params import Params, base
from fedlens.strategies.protocol import EXTRA, WEIGHT, Report, Sites, Task, Total
from fedlens.training.local_round import Batch, LocalRound, LocalRule

if TYPE_CHECKING:
    from fedlens.models.network import Network


@dataclass(frozen=True)
class Round:
    """What the coordinator tells a strategy, and through it the sites."""

    number: int
    config: Report = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)
    total_weight: float = 1.0
    """Of all sites that train, whether drawn in this round or not."""
    validators: Sites | None = None
    features: Arrays = field(default_factory=dict)
    """For each of `model.features`, which of the head's inputs are of that kind."""
    secure: bool = False
    """Whether the sums hide each site's part from the coordinator."""

    def task(self, name: str, arrays: Arrays, expects: dict[str, tuple[int, ...]]) -> Task:
        return Task(name, arrays | self.arrays, {"round": self.number, **self.config}, expects)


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

    def __init__(self, options: Any) -> None:
        self.options = options
        self.state: Arrays = {}
        """What the server remembers between rounds. It is saved with each checkpoint."""
        self.notes: list[str] = []
        """What a reader of the run's metrics should know."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.options or ''})"

    def check(self, params: Params, network: "Network") -> None:
        """Before training, with the network at its least frozen: refuse it, or add a note."""

    def kept_at_site(self, network: "Network") -> set[str]:
        """The keys of the state dict that each site trains for itself, and never sends."""
        return set()

    # At a site.

    @property
    def local_lr_factor(self) -> float:
        return 1.0

    def objective(self, batch: Batch) -> Tensor:
        return batch.losses.mean()

    def adjust_gradients(self, local: LocalRound) -> None:
        """Between the backward pass and the optimiser's step."""

    def own_rule(self) -> LocalRule | None:
        """How a site trains its own model, after its part of each round. It is never sent."""
        return None

    def finish(self, local: LocalRound) -> Arrays:
        """After the last step: arrays with the names and shapes of `broadcast`, for `absorb`."""
        return {}

    # At the server.

    def broadcast(self, parameters: Arrays) -> Arrays:
        """Arrays that go to the sites beside the model."""
        return {}

    def absorb(self, mean: Arrays, share: float) -> None:
        """Takes the weighted mean of `finish`, and the share of all weight that took part."""

    def combine(self, sites: Sites, task: Task) -> Total:
        """The sites' weighted updates as one, which is then divided by its `WEIGHT`."""
        return sites.sum(task)

    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        """New parameters, from the weighted mean of the sites' changes."""
        return {key: value + mean_change[key] for key, value in parameters.items()}

    def run_round(
        self, sites: Sites, start: Checkpoint, this: Round
    ) -> tuple[Checkpoint, dict[str, Report]]:
        extra = prefixed(EXTRA, self.broadcast(start.parameters))
        shapes = {key: a.shape for key, a in (start.parameters | start.buffers | extra).items()}
        total = self.combine(sites, this.task("train", start.arrays | extra, shapes | {WEIGHT: ()}))
        mean = {key: total.arrays[key] / total.arrays[WEIGHT] for key in shapes}
        self.absorb(under(EXTRA, mean), float(total.arrays[WEIGHT]) / this.total_weight)
        # Copies, so that a step that works in place cannot change the checkpoint that is kept.
        stepped = self.server_step(
            {key: old.copy() for key, old in start.parameters.items()},
            {key: mean[key] for key in start.parameters},
        )
        parameters = self._checked(start.parameters, stepped)
        buffers = {key: _like(old, mean[key]) for key, old in start.buffers.items()}
        return replace(start, parameters=parameters, buffers=buffers), total.reports

    def _checked(self, old: Arrays, stepped: Arrays) -> Arrays:
        name = type(self).__name__
        if not isinstance(stepped, dict) or {k: np.shape(a) for k, a in stepped.items()} != {
            k: a.shape for k, a in old.items()
        }:
            raise FederationError(
                f"The server step of {name} must return an array for each parameter, in its shape."
            )
        with np.errstate(over="ignore"):
            new = {key: _like(array, stepped[key]) for key, array in old.items()}
        if not all_finite(new):
            raise FederationError(
                f"The server step of {name} gave NaN or infinity. Lower its rate."
            )
        return new


def weighted_update(
    start: Arrays, trained: Checkpoint, weight: int, extra: Arrays | None = None
) -> Arrays:
    """A site's part of the sum that `run_round` asks for.

    Buffers go as values, not changes: a rounded change could make a small variance negative.
    """
    changes = {key: new - start[key] for key, new in trained.parameters.items()}
    parts = changes | trained.buffers | prefixed(EXTRA, extra or {})
    return {key: np.asarray(a * weight) for key, a in parts.items()} | {WEIGHT: np.array(weight)}


def _like(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Keeps the dtype: BatchNorm's counter is an integer scalar."""
    return np.asarray(new if old.dtype.kind == "f" else np.rint(new), dtype=old.dtype)
