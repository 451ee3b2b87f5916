"""FedBN: Li et al. 2021, Federated Learning on Non-IID Features via Local Batch Normalization."""

from typing import TYPE_CHECKING

from timm.layers import RmsNorm, RmsNorm2d
from torch import nn

from fedlens.errors import ParamsError
from fedlens.params import Params
from fedlens.strategies.base import Strategy

if TYPE_CHECKING:
    from fedlens.models.network import Network

_NORMALISATIONS = (
    nn.modules.batchnorm._NormBase,  # BatchNorm and InstanceNorm
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
    RmsNorm,
    RmsNorm2d,
)


class FedBN(Strategy):
    def check(self, params: Params, network: "Network") -> None:
        if not self.kept_at_site(network) & network.checkpoint().arrays.keys():
            raise ParamsError(
                "fedbn keeps the normalisation layers at each site, and none of them trains here, "
                "so it would equal fedavg. Lower model.freeze, or choose another strategy."
            )

    def kept_at_site(self, network: "Network") -> set[str]:
        return {
            f"{path}.{key}"
            for path, module in network.named_modules()
            if isinstance(module, _NORMALISATIONS)
            for key in module.state_dict()
        }
