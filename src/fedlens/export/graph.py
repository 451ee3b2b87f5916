"""What is exported: one image's pixels in; calibrated probabilities, maps and doubts out."""

import torch
from torch import Tensor, nn

from fedlens.export.heat import reader_for, without_map
from fedlens.models.limits import Checks, Limits
from fedlens.models.locate import LEAST_PEAK, enlargement
from fedlens.models.measures import measure
from fedlens.models.network import Network
from fedlens.params.data import Image

INPUT, PROBABILITIES, HEAT_MAP = "image", "probabilities", "heat_map"
LESION, DOUBTS, PLAUSIBLE = "lesion", "doubts", "plausible"
FEW_WEIGHTS = 10_000
"""Fewer weights than this save nothing worth their error. That spares the first layer."""


class Graph(nn.Module):
    """It takes (1, 3, size, size): RGB from 0 to 255, already fitted to the square."""

    mix: Tensor

    def __init__(
        self, network: Network, image: Image, temperature: float, limits: Limits | None = None
    ) -> None:
        super().__init__()
        self.network, self._temperature = network.cpu().eval().requires_grad_(False), temperature
        self._stretches, self.checks = image.intensity == "minmax", limits and Checks(limits)
        ramp = torch.linspace(0, 255, 3 * image.size**2)
        self.example = ramp.view(1, image.size, image.size, 3).permute(0, 3, 1, 2).contiguous()
        weights, branches = network.head.class_weights(), network.branches
        self._readers = [reader_for(branch, self.example / 255) for branch in branches]
        found = (n for n, reader in enumerate(self._readers) if reader is not without_map)
        self.mapped = None if weights is None else next(found, None)
        """The branch that the heat map is of."""
        if weights is not None:
            # As in Grad-CAM here: what all classes share decides nothing.
            mix = weights - weights.mean(dim=0)
            mix = mix.split([branch.width for branch in branches], dim=1)[self.mapped or 0]
            self.register_buffer("mix", (mix / mix.abs().max().clamp(min=1e-12))[:, :, None, None])
        for index, head in enumerate(network.lesion_heads.values()):
            side = head.lesion_shares(branches[index].extract(self.example / 255).patches).shape[1]
            self.register_buffer(f"stretch{index}", enlargement(side, image.size).contiguous())
        self.eval()

    @property
    def outputs(self) -> list[str]:
        present = {
            PROBABILITIES: True,
            HEAT_MAP: self.mapped is not None,
            LESION: self.network.lesion_heads,
            DOUBTS: self.checks,
            PLAUSIBLE: self.checks and len(self.checks.least_odds),
        }
        return [name for name, is_there in present.items() if is_there]

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        if self._stretches:
            images = pixels - pixels.amin((1, 2, 3), keepdim=True)
            images = images / images.amax((1, 2, 3), keepdim=True).clamp(min=1)
        else:
            images = pixels / 255
        pairs = zip(self._readers, self.network.branches, strict=True)
        read = [reader(branch, images) for reader, branch in pairs]
        features = torch.cat([own.features for own in read], dim=1)
        logits = self.network.head(features)
        outputs = [(logits / self._temperature).softmax(dim=1)]
        if self.mapped is not None and (shares := read[self.mapped].shares) is not None:
            outputs.append(nn.functional.conv2d(shares, self.mix).relu())
        if self.network.lesion_heads:
            outputs.append(self._lesion([own.patches for own in read if own.patches is not None]))
        if self.checks:
            outputs += self.checks(measure(pixels), features, logits)
        return tuple(outputs)

    def _lesion(self, patches: list[Tensor]) -> Tensor:
        """As `locate.lesion_map`, up to the weak regions, which an app leaves out itself."""
        maps = []
        for index, head in enumerate(self.network.lesion_heads.values()):
            stretch = self.get_buffer(f"stretch{index}")
            maps.append(stretch @ head.lesion_shares(patches[index])[0] @ stretch.T)
        mean = torch.stack(maps).mean(0, keepdim=True).relu()
        return mean / mean.amax((1, 2), keepdim=True).clamp(min=LEAST_PEAK)
