"""SCAFFOLD: Karimireddy et al. 2020, Stochastic Controlled Averaging for Federated Learning.

A site's control variate is the mean of its uncorrected gradients over the round. With plain SGD
that is the paper's option II, and unlike (x - y) / (K lr), it is still a gradient under Adam.
"""

import numpy as np
import torch
from torch import Tensor

from fedlens.models.checkpoint import Arrays
from fedlens.params.strategies import ScaffoldOptions
from fedlens.strategies.base import Strategy
from fedlens.training.local_round import LocalRound


class Scaffold(Strategy):
    Options = ScaffoldOptions

    def __init__(self, options: ScaffoldOptions) -> None:
        super().__init__(options)
        self._corrections: dict[str, Tensor] = {}
        self._gradient_sums: dict[str, Tensor] = {}
        self._steps = 0

    def adjust_gradients(self, local: LocalRound) -> None:
        self._steps += 1
        for name, control in local.received.items():
            gradient = local.gradient(name)
            if self._steps == 1:
                correction = torch.as_tensor(control - local.memory.get(name, 0))
                self._corrections[name] = torch.empty_like(gradient).copy_(correction)
                self._gradient_sums[name] = torch.zeros_like(gradient)
            self._gradient_sums[name] += gradient
            gradient += self._corrections[name]

    def finish(self, local: LocalRound) -> Arrays:
        changes = {name: np.zeros_like(control) for name, control in local.received.items()}
        for name, total in self._gradient_sums.items():
            control = (total / self._steps).cpu().numpy()
            changes[name], local.memory[name] = control - local.memory.get(name, 0), control
        return changes

    def broadcast(self, parameters: Arrays) -> Arrays:
        return {key: self.state.get(key, np.zeros_like(array)) for key, array in parameters.items()}

    def absorb(self, mean: Arrays, share: float) -> None:
        for key, change in mean.items():
            self.state[key] = np.asarray(self.state.get(key, 0) + share * change, np.float32)

    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        return {key: old + self.options.eta * mean_change[key] for key, old in parameters.items()}
