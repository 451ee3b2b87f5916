"""The baseline without a federation: each site trains, standardises and selects alone."""

from fedlens.strategies.fedavg import FedAvg


class Standalone(FedAvg):
    trains_alone = True
