"""FedAdam: Reddi et al. 2021, Adaptive Federated Optimization."""

import numpy as np

from fedlens.params.strategies import FedAdamOptions
from fedlens.strategies.adaptive import Adaptive


class FedAdam(Adaptive):
    Options = FedAdamOptions

    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray:
        return self.options.beta2 * old + (1 - self.options.beta2) * squared_change

    def rate(self, step: int) -> float:
        options = self.options
        if not options.bias_correction:
            return options.eta
        power = step + 1  # As Flower has it; Adam's own correction uses the step.
        return options.eta * (1 - options.beta2**power) ** 0.5 / (1 - options.beta1**power)
