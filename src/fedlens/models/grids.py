"""A backbone's outputs as grids over the image, whatever its family."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from timm.models import Hiera
from torch import Tensor, nn

from fedlens.models.backbones.base import Backbone
from fedlens.models.backbones.transformers_models import Transformer


class LayerOutput(NamedTuple):
    grid: Tensor
    """(N, channels, height, width)."""
    class_token: Tensor | None
    """(N, channels), in a ViT that has one."""


class LayerCall(NamedTuple):
    """One use of a layer, whose output for one image is a grid."""

    path: str
    layer: nn.Module
    call: int
    """A block may use one layer several times."""
    shape: tuple[int, ...]


def prefix_tokens(backbone: Any) -> int:
    """Return the class token and any registers, which stand for no place in the image."""
    return getattr(backbone, "num_prefix_tokens", 1)


def side_of(tokens: int) -> int:
    """Return the side of the square that so many patches make, or else 0."""
    return side if tokens > 1 and (side := math.isqrt(tokens)) ** 2 == tokens else 0


def as_grid(backbone: Any, output: object) -> Tensor | None:
    """Return (N, channels, height, width), if this is a square of features or of tokens."""
    if not isinstance(output, Tensor):
        return None
    channels_last = getattr(backbone, "output_fmt", "") == "NHWC"
    if output.ndim == 3 and not channels_last:
        # Some families have no class token, or add it late.
        if side := side_of(output.shape[1] - prefix_tokens(backbone)) or side_of(output.shape[1]):
            if isinstance(backbone, Hiera):  # It keeps the tokens of each window together.
                block = next(
                    at for at, (_, size) in backbone.reroll.schedule.items() if size[0] == side
                )
                return backbone.reroll(output, block).permute(0, 3, 1, 2)
            return output[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))
    elif output.ndim == 4:
        grid = output.permute(0, 3, 1, 2) if channels_last else output
        if grid.shape[2] == grid.shape[3] > 1:
            return grid
    return None


def layer_output(backbone: Any, output: Tensor) -> LayerOutput:
    grid = as_grid(backbone, output)
    assert grid is not None
    has_token = output.ndim == 3 and output.shape[1] > grid.shape[2] ** 2
    has_token = has_token and getattr(backbone, "cls_token", True) is not None
    return LayerOutput(grid, output[:, 0] if has_token else None)


def last_grid(backbone: Any, normalised: Tensor) -> Tensor | None:
    """Return what the backbone pools, or takes its class token from."""
    if isinstance(backbone, Transformer) and backbone.global_pool == "token":
        return as_grid(backbone, backbone.blocks[-1](backbone.blocks[:-2](normalised)))
    if not isinstance(backbone, Backbone):
        return as_grid(backbone, backbone.forward_features(normalised))
    output, last = normalised, None
    for block in backbone.blocks:
        if (grid := as_grid(backbone, output := block(output))) is not None:
            last = grid
    return last


@torch.no_grad()
def trace_grids(backbone: nn.Module, image: Tensor) -> list[LayerCall]:
    """List the grids in the order in which the layers end, for a batch of one."""
    grid_calls: list[LayerCall] = []

    def note(path: str, calls: Iterator[int], layer: nn.Module, inputs: Any, output: Any) -> None:
        call = next(calls)
        if as_grid(backbone, output) is not None and len(output) == 1:
            grid_calls.append(LayerCall(path, layer, call, tuple(output.shape)))

    with ExitStack() as hooks:
        for path, layer in backbone.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(note, path, count())))
        backbone(image)
    return grid_calls
