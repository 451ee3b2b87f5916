"""Ditto: Li et al. 2021, Fair and Robust Federated Learning Through Personalization."""

from fedlens.params.strategies import DittoOptions
from fedlens.strategies.base import Strategy
from fedlens.strategies.fedprox import FedProx


class Ditto(Strategy):
    Options = DittoOptions
    personalizes = True

    def own_rule(self) -> FedProx:
        """The pull is towards the round's global model, while the site's own one trains on."""
        return FedProx(self.options)
