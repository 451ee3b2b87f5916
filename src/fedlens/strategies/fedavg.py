"""FedAvg: McMahan et al. 2017, Communication-Efficient Learning of Deep Networks."""

from fedlens.strategies.base import Strategy


class FedAvg(Strategy):
    """Cross-entropy at the sites, and their weighted mean at the server: every default."""
