"""FedYogi: Reddi et al. 2021, Adaptive Federated Optimization."""

import numpy as np

from fedlens.params.strategies import FedYogiOptions
from fedlens.strategies.adaptive import Adaptive


class FedYogi(Adaptive):
    Options = FedYogiOptions

    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray:
        return old - (1 - self.options.beta2) * squared_change * np.sign(old - squared_change)
