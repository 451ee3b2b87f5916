"""FedAvg: McMahan et al. 2017, Communication-Efficient Learning of Deep Networks."""

from fedlens.models.checkpoint import Arrays
from fedlens.strategies.base import Strategy


class FedAvg(Strategy):
    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        return {key: value + mean_change[key] for key, value in parameters.items()}
