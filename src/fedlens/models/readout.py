"""Features from a frozen backbone's inner layers, and from the lesion that a linear head finds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.models.grids import LayerOutput
from fedlens.params.model import Feature

# Raise this when a change here changes what `extract` gives.
READOUT_VERSION = 1
DEPTHS = (0.5, 0.75, 1.0)
"""The blocks that are read, as shares of the backbone's: 6, 9 and 12 of a small ViT."""
SUBDIVISION = 2
"""The lesion head gives each patch this many values across, and as many down."""
# The sums that fit a head grow with the square of its width.
_MOST_CHANNELS = 512


class Extracted(NamedTuple):
    """All that does not depend on the lesion head, and so can be cached."""

    summary: Tensor
    """(N, width): the backbone's output, then each block's class token and mean patch."""
    patches: Tensor
    """(N, channels, side, side): the blocks' normalised patch tokens, on one grid."""


def blocks_to_read(blocks: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(blocks[math.ceil(depth * len(blocks)) - 1] for depth in DEPTHS))


def extract(last: Tensor, layers: Sequence[LayerOutput]) -> Extracted:
    summary, patches, side = [last], [], layers[len(layers) // 2].grid.shape[2]
    for grid, class_token in layers:
        normalised = normalised_tokens(grid)
        if class_token is None:
            summary.append(grid.mean((2, 3)))
        else:
            summary += [_normalised(class_token), normalised.mean((2, 3))]
        patches.append(_resized(normalised, side))
    return Extracted(torch.cat(summary, dim=1).float(), torch.cat(patches, dim=1).float())


def normalised_tokens(grid: Tensor) -> Tensor:
    return _normalised(grid.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _normalised(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)


def _resized(grid: Tensor, side: int) -> Tensor:
    if (merged := math.ceil(grid.shape[1] / _MOST_CHANNELS)) > 1:
        grid = grid[:, : grid.shape[1] // merged * merged].unflatten(1, (-1, merged)).mean(2)
    return grid if grid.shape[2] == side else functional.interpolate(grid, side, mode="bilinear")


class Readout(nn.Module):
    """From what was extracted to a branch's features. `methods/lesion/` fits its buffers."""

    lesion_weight: Tensor
    lesion_bias: Tensor

    def __init__(
        self,
        features: Sequence[Feature],
        last: Tensor,
        layers: Sequence[LayerOutput],
        contrast: bool = False,
        labels: int = 1,
    ) -> None:
        """Size the features from `last` and `layers`, the backbone's outputs for any image."""
        super().__init__()
        self.contrast, example, last_width = contrast, extract(last, layers), last.shape[1]
        self.mean_patch_columns, end = list[slice](), last_width
        for grid, class_token in layers:
            end += grid.shape[1] * (1 if class_token is None else 2)
            self.mean_patch_columns.append(slice(end - grid.shape[1], end))
        self._last_width, (_, channels, self.side, _) = last_width, example.patches.shape
        widths = {
            "last": last_width,
            "layers": example.summary.shape[1] - last_width,
            "lesion": 2 * channels,
            "patches": 0,
        }
        self.widths = {name: widths[name] for name in features}
        self.locates, self.channels = "lesion" in features, channels
        self.keeps_patches = self.locates or "patches" in features
        if self.locates:
            self.register_buffer("lesion_weight", torch.zeros(labels * SUBDIVISION**2, channels))
            self.register_buffer("lesion_bias", torch.zeros(labels * SUBDIVISION**2))

    def forward(self, extracted: Extracted) -> Tensor:
        return self.join(extracted.summary, self.pool(extracted.patches) if self.locates else None)

    def join(self, summary: Tensor, pooled: Tensor | None) -> Tensor:
        last, layers = summary[:, : self._last_width], summary[:, self._last_width :]
        parts = {"last": last, "layers": layers, "patches": last[:, :0]}
        parts |= {} if pooled is None else {"lesion": pooled}
        return torch.cat([parts[name] for name in self.widths], dim=1)

    def mean_patches(self, summary: Tensor) -> Tensor:
        """Pick each block's mean patch, which tells the kind of picture better than its source."""
        return torch.cat([summary[:, columns] for columns in self.mean_patch_columns], dim=1)

    def activation(self, summary: Tensor, patches: Tensor | None) -> Tensor:
        """Return what a branch's prefix gives: its features, and then its mean patches."""
        pooled = self.pool(patches) if self.locates and patches is not None else None
        return torch.cat([self.join(summary, pooled), self.mean_patches(summary)], dim=1)

    def lesion_shares(self, patches: Tensor) -> Tensor:
        """Estimate each place's share of each label, on a grid finer than the patches."""
        return functional.pixel_shuffle(self._by_patch(patches), SUBDIVISION)

    def pool(self, patches: Tensor) -> Tensor:
        """Return the mean token of the lesion, and of the ring around it.

        Unfitted, those of the image.
        """
        return (self.weights(patches) @ patches.flatten(2).transpose(1, 2)).flatten(1)

    def weights(self, patches: Tensor) -> Tensor:
        """Return (N, 2, places): each place's part in the lesion, and in the ring."""
        shares = self._by_patch(patches).mean(1, keepdim=True).clamp(min=1e-4)
        inside = (shares / shares.amax((2, 3), keepdim=True)) ** 3
        ring = functional.max_pool2d(inside, 3, stride=1, padding=1) - inside + 1e-6
        weights = torch.cat([inside, ring], dim=1).flatten(2)
        weights = weights / weights.sum(2, keepdim=True)
        if not self.contrast:
            return weights
        is_fitted = self.lesion_weight.abs().amax().sign()  # Or nothing would be left.
        return weights - is_fitted / weights.shape[2]

    def _by_patch(self, patches: Tensor) -> Tensor:
        values = self.lesion_weight[None] @ patches.flatten(2) + self.lesion_bias[:, None]
        return values.reshape(-1, len(self.lesion_bias), *patches.shape[2:])
