"""FedPer: Arivazhagan et al. 2019, Federated Learning with Personalization Layers."""

from typing import TYPE_CHECKING

from fedlens.params import Params
from fedlens.params.schedule import backbone_trains
from fedlens.strategies.base import Strategy

if TYPE_CHECKING:
    from fedlens.models.network import Network


class FedPer(Strategy):
    def check(self, params: Params, network: "Network") -> None:
        if not backbone_trains(params):
            self.notes.append(
                "Only the head trains, and FedPer keeps it at each site. So the sites share just "
                "the features' mean and scale, and any lesion head. Lower model.freeze for more."
            )

    def kept_at_site(self, network: "Network") -> set[str]:
        return {f"head.{name}" for name, _ in network.head.named_parameters()}
