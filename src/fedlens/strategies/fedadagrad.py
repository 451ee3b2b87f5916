"""FedAdagrad: Reddi et al. 2021, Adaptive Federated Optimization."""

import numpy as np

from fedlens.params.strategies import FedAdagradOptions
from fedlens.strategies.adaptive import Adaptive


class FedAdagrad(Adaptive):
    Options = FedAdagradOptions

    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray:
        return old + squared_change
