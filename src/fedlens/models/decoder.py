"""A small decoder, from a frozen backbone's patches to features for each label's logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 64
FINER = 4
"""The head gives each patch this many logits across, and as many down."""
_DILATIONS = (1, 2, 4)
_DROPOUT = 0.2


class Decoder(nn.Module):
    """It narrows each patch, adds the whole image's context, and mixes ever wider neighbours."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow, self.context = nn.Linear(channels, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, WIDTH),
                nn.Conv2d(WIDTH, WIDTH, 3, padding=dilation, dilation=dilation),
                nn.GELU(),
            )
            for dilation in _DILATIONS
        )

    def forward(self, patches: Tensor) -> Tensor:
        # Dropping an image's channels in the weights costs far less than in its patches.
        kept = functional.dropout(
            torch.ones_like(patches[:, None, :, 0, 0]), _DROPOUT, self.training
        )
        grid = (self.narrow.weight * kept) @ patches.flatten(2) + self.narrow.bias[:, None]
        grid = grid + self.context(torch.cat([grid.mean(2), grid.amax(2)], dim=1))[:, :, None]
        grid = grid.unflatten(2, patches.shape[2:])
        for block in self.blocks:
            grid = grid + block(grid)
        return grid


def mask_head(labels: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(WIDTH, labels * FINER**2, 1), nn.PixelShuffle(FINER))
