"""A branch's features with each place's part in each, so that a heat map needs no backward pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.models.branch import Branch
from fedlens.models.readout import Extracted, blocks_to_read, extract, normalised_tokens

_STEP = 0.01


class Mapped(NamedTuple):
    features: Tensor
    shares: Tensor | None
    """(1, features, side, side)."""
    patches: Tensor | None = None
    """What its lesion head takes."""
    mean_patches: Tensor | None = None


Reader = Callable[[Branch, Tensor], Mapped]


@torch.no_grad()
def reader_for(branch: Branch, images: Tensor) -> Reader:
    """The first that gives this branch's own features."""
    if branch.readout:
        return _by_inner_layers
    expected = branch(images)
    for reader in (_by_pooling, _by_tokens):
        try:
            features, shares, *_ = reader(branch, images)
        except (AssertionError, AttributeError, IndexError, RuntimeError):
            continue
        fits = shares is not None and features.shape == expected.shape == shares.shape[:2]
        if fits and (features - expected).abs().max() <= 1e-4 * expected.abs().max():
            return reader
    return without_map


def without_map(branch: Branch, images: Tensor) -> Mapped:
    return Mapped(branch(images), None)


def _by_pooling(branch: Branch, images: Tensor) -> Mapped:
    """Grad-CAM, for a backbone that ends in average pooling."""
    backbone, grid = branch.backbone, branch.patch_grid(images)
    assert grid is not None
    if not hasattr(backbone, "norm_head"):
        return Mapped(grid.mean((2, 3)), grid)
    # MobileNet V3 and V4 go on after pooling: a linear layer, then a function of each feature.
    layer = backbone.conv_head
    grid = functional.conv2d(grid, layer.weight)
    pooled = grid.mean((2, 3), keepdim=True)
    if layer.bias is not None:
        pooled = pooled + layer.bias[:, None, None]
    below, at, above = (backbone.act2(backbone.norm_head(pooled + n * _STEP)) for n in (-1, 0, 1))
    return Mapped(at.flatten(1), grid * ((above - below) / (2 * _STEP)))


def _by_tokens(branch: Branch, images: Tensor) -> Mapped:
    """For a ViT: each patch's token stands in for the class token, which lies in the same space."""
    features, [(grid, _)] = branch.inner_layers(images, branch.blocks[-1:])
    last_norm = [layer for layer in branch.backbone.modules() if isinstance(layer, nn.LayerNorm)][
        -1
    ]
    tokens = normalised_tokens(grid) * last_norm.weight[:, None, None]
    return Mapped(features, tokens - tokens.mean((2, 3), keepdim=True))


def _by_inner_layers(branch: Branch, images: Tensor) -> Mapped:
    """Means of patches are split up exactly, and a class token as in `_by_tokens`."""
    readout = branch.readout
    assert readout
    last, layers = branch.inner_layers(images, blocks_to_read(branch.blocks))
    summary, patches = extract(last, layers)
    side, by_kind = patches.shape[2], {}
    if "last" in readout.widths:
        by_kind["last"] = [patches.new_zeros(1, last.shape[1], side, side)]
    grids = [[g] if token is None else [normalised_tokens(g)] * 2 for g, token in layers]
    by_kind["layers"] = [_resized(grid, side) for own in grids for grid in own]
    if readout.locates:
        weights = readout.weights(patches).reshape(1, 2, side, side) * side**2
        by_kind["lesion"] = [patches * weights[:, :1], patches * weights[:, 1:]]
    shares = torch.cat([grid for name in readout.widths for grid in by_kind[name]], dim=1)
    features = readout(Extracted(summary, patches))
    centred = shares - shares.mean((2, 3), keepdim=True)
    return Mapped(
        features, centred, patches if readout.locates else None, readout.mean_patches(summary)
    )


def _resized(grid: Tensor, side: int) -> Tensor:
    return grid if grid.shape[2] == side else functional.interpolate(grid, side, mode="bilinear")
