"""A backbone's outputs as grids over the image, whatever its family."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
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
    if hasattr(backbone, "num_prefix_tokens"):
        return backbone.num_prefix_tokens
    options = getattr(backbone, "options", None)
    return 1 + (options.get("num_register_tokens", 0) if isinstance(options, dict) else 0)


def as_grid(backbone: Any, output: object) -> Tensor | None:
    """Return (N, channels, height, width), if this is a square of features or of tokens."""
    if not isinstance(output, Tensor):
        return None
    channels_last = getattr(backbone, "output_fmt", "") == "NHWC"
    if output.ndim == 3 and not channels_last:
        patches = output.shape[1] - prefix_tokens(backbone)
        if patches > 1 and (side := math.isqrt(patches)) ** 2 == patches:
            return output[:, -patches:].transpose(1, 2).unflatten(2, (side, side))
    elif output.ndim == 4:
        grid = output.permute(0, 3, 1, 2) if channels_last else output
        if grid.shape[2] == grid.shape[3] > 1:
            return grid
    return None


def layer_output(backbone: Any, output: Tensor) -> LayerOutput:
    grid = as_grid(backbone, output)
    assert grid is not None
    has_token = output.ndim == 3 and getattr(backbone, "cls_token", True) is not None
    return LayerOutput(grid, output[:, 0] if has_token else None)


def last_grid(backbone: Any, normalised: Tensor) -> Tensor | None:
    """Return what the backbone pools, or takes its class token from."""
    if isinstance(backbone, Transformer):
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
