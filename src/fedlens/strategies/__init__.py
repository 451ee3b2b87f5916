"""How the sites' training is combined: one file for each strategy."""

from fedlens.strategies.base import Strategy
from fedlens.strategies.centralized import Centralized
from fedlens.strategies.fedavg import FedAvg
from fedlens.strategies.standalone import Standalone

STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "centralized": Centralized,
    "standalone": Standalone,
}
