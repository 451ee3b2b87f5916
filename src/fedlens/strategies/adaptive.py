"""What the server optimisers of Reddi et al. 2021, Adaptive Federated Optimization, share."""

from abc import ABC, abstractmethod

import numpy as np

from fedlens.models.checkpoint import Arrays
from fedlens.strategies.base import Strategy


class Adaptive(Strategy, ABC):
    """Both moments start at zero, as in Flower, also for layers that a later stage unfreezes."""

    @property
    def local_lr_factor(self) -> float:
        return self.options.eta_l

    @abstractmethod
    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray: ...

    def rate(self, step: int) -> float:
        return self.options.eta

    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        beta1, state, stepped = self.options.beta1, self.state, {}
        state["steps"] = np.asarray(state.get("steps", 0) + 1)
        rate = self.rate(int(state["steps"]))
        for key, change in mean_change.items():
            first = beta1 * state.get(f"first/{key}", 0) + (1 - beta1) * change
            second = self.second_moment(state.get(f"second/{key}", np.zeros(())), change**2)
            state[f"first/{key}"], state[f"second/{key}"] = first, second
            stepped[key] = parameters[key] + rate * first / (np.sqrt(second) + self.options.tau)
        return stepped
