"""What is exported: one image's pixels in, calibrated probabilities and a heat map out."""

import torch
from torch import Tensor, nn

from fedlens.models.branch import Branch
from fedlens.models.network import Network
from fedlens.params.data import Image

INPUT, PROBABILITIES, HEAT_MAP = "image", "probabilities", "heat_map"
FEW_WEIGHTS = 10_000
"""Fewer weights than this save nothing worth their error. That spares the first layer."""
_STEP = 0.01


class Graph(nn.Module):
    """It takes (1, 3, size, size): RGB from 0 to 255, already fitted to the square."""

    mix: Tensor

    def __init__(self, network: Network, image: Image, temperature: float) -> None:
        super().__init__()
        self.network, self._temperature = network.cpu().eval().requires_grad_(False), temperature
        self._stretches = image.intensity == "minmax"
        ramp = torch.linspace(0, 255, 3 * image.size**2)
        self.example = ramp.view(1, image.size, image.size, 3).permute(0, 3, 1, 2).contiguous()
        weights = network.head.class_weights()
        found = (n for n, branch in enumerate(network.branches) if _has_map(branch, self.example))
        self.mapped = None if weights is None else next(found, None)
        """The branch that the heat map is of."""
        if weights is not None:
            # As in Grad-CAM here: what all classes share decides nothing.
            mix = weights - weights.mean(dim=0)
            mix = mix.split([branch.width for branch in network.branches], dim=1)[self.mapped or 0]
            self.register_buffer("mix", (mix / mix.abs().max().clamp(min=1e-12))[:, :, None, None])
        self.eval()

    @property
    def outputs(self) -> list[str]:
        return [PROBABILITIES, *[HEAT_MAP] * (self.mapped is not None)]

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        if self._stretches:
            pixels = pixels - pixels.amin((1, 2, 3), keepdim=True)
            images = pixels / pixels.amax((1, 2, 3), keepdim=True).clamp(min=1)
        else:
            images = pixels / 255
        features, maps = [], []
        for index, branch in enumerate(self.network.branches):
            if index == self.mapped:
                pooled, shares = _features_and_shares(branch, images)
                maps.append(nn.functional.conv2d(shares, self.mix).relu())
            else:
                pooled = branch(images)
            features.append(pooled)
        logits = self.network.head(torch.cat(features, dim=1))
        return ((logits / self._temperature).softmax(dim=1), *maps)


def _features_and_shares(branch: Branch, images: Tensor) -> tuple[Tensor, Tensor]:
    """And each place's part in each feature, with which Grad-CAM needs no backward pass."""
    backbone, grid = branch.backbone, branch.patch_grid(images)
    assert grid is not None
    if not hasattr(backbone, "norm_head"):
        return grid.mean((2, 3)), grid
    # MobileNet V3 and V4 go on after pooling: a linear layer, then a function of each feature.
    layer = backbone.conv_head
    grid = nn.functional.conv2d(grid, layer.weight)
    pooled = grid.mean((2, 3), keepdim=True)
    if layer.bias is not None:
        pooled = pooled + layer.bias[:, None, None]
    below, at, above = (backbone.act2(backbone.norm_head(pooled + n * _STEP)) for n in (-1, 0, 1))
    return at.flatten(1), grid * ((above - below) / (2 * _STEP))


@torch.no_grad()
def _has_map(branch: Branch, example: Tensor) -> bool:
    """Whether the backbone ends as `_features_and_shares` supposes."""
    if branch.readout:
        return False
    images = example / 255
    try:
        features, _ = _features_and_shares(branch, images)
    except (AssertionError, AttributeError, IndexError, RuntimeError):
        return False
    expected = branch(images)
    fits = features.shape == expected.shape
    return fits and bool((features - expected).abs().max() <= 1e-4 * expected.abs().max())
