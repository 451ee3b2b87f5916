"""FedProx: Li et al. 2020, Federated Optimization in Heterogeneous Networks."""

from fedlens.params.strategies import FedProxOptions
from fedlens.strategies.base import Strategy
from fedlens.training.local_round import LocalRound


class FedProx(Strategy):
    Options = FedProxOptions

    def adjust_gradients(self, local: LocalRound) -> None:
        """Adds the gradient of mu/2 |w - w0|^2."""
        for name, parameter in local.parameters.items():
            local.gradient(name).add_(parameter - local.start[name], alpha=self.options.mu)
