"""FedMRI, as the OCTA paper defines it: FedProx's term and a contrastive one."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from fedlens.params import Params
from fedlens.params.schedule import backbone_trains
from fedlens.params.strategies import FedMRIOptions
from fedlens.strategies.fedprox import FedProx
from fedlens.training.local_round import Batch

if TYPE_CHECKING:
    from fedlens.models.network import Network


class FedMRI(FedProx):
    Options = FedMRIOptions

    def check(self, params: Params, network: "Network") -> None:
        if params.privacy.dp:
            self.notes.append(
                "FedMRI's contrastive term is off under DP, since its negatives would be other "
                "private images. This run equals FedProx."
            )
        elif not backbone_trains(params):
            self.notes.append(
                "Only the head trains, so FedMRI's contrastive term has no gradient and this run "
                "equals FedProx. Lower model.freeze to use the term."
            )

    def objective(self, batch: Batch) -> Tensor:
        loss = super().objective(batch)
        has_negatives = len(batch.labels) > 1  # Never under DP, which shows it one image at a time.
        if not (self.options.contrastive_weight and has_negatives and batch.features.requires_grad):
            return loss
        term = info_nce(batch.features, batch.start_features, self.options.temperature)
        return loss + self.options.contrastive_weight * term


def info_nce(local: Tensor, anchors: Tensor, temperature: float) -> Tensor:
    """Each row should be nearer to its own anchor than to those of the other rows."""
    similarity = functional.normalize(local.float()) @ functional.normalize(anchors.float()).T
    own = torch.arange(len(local), device=local.device)
    return functional.cross_entropy(similarity / temperature, own)
