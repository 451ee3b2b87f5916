"""The baseline that sharing images would give: one client that holds them all."""

from fedlens.strategies.fedavg import FedAvg


class Centralized(FedAvg):
    pools_data = True
