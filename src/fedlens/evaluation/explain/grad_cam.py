"""Grad-CAM (Selvaraju et al. 2017) for one branch of a network, whatever its family."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import scale_cam_image
from torch import Tensor, nn

from fedlens.errors import ModelError
from fedlens.models.branch import Branch
from fedlens.models.network import Network

_BEFORE_ATTENTION = ("norm1", "layernorm_before")


class _Output(NamedTuple):
    name: str
    layer: nn.Module
    call: int
    """A block may use one layer several times."""
    shape: tuple[int, ...]


def grad_cam(network: Network, index: int, images: Tensor, targets: np.ndarray) -> np.ndarray:
    """(N, size, size), from 0 to 1: what speaks for each image's target class over the others."""
    outputs, as_grid = _target_layers(network.branches[index], images[:1])
    model = _Tapped(network.requires_grad_(False), index, len(outputs))
    cam = _SummedGradCAM(model, list(model.taps), as_grid)
    with ExitStack() as hooks, torch.enable_grad():
        for output, tap in zip(outputs, model.taps, strict=True):
            hook = partial(_through, tap, output.call, count())
            hooks.enter_context(output.layer.register_forward_hook(hook))
        return cam(images, [partial(_lead, int(target)) for target in targets])


def prefix_tokens(backbone: Any) -> int:
    """The class token and any registers, which stand for no place in the image."""
    if hasattr(backbone, "num_prefix_tokens"):
        return backbone.num_prefix_tokens
    options = getattr(backbone, "options", None)
    return 1 + (options.get("num_register_tokens", 0) if isinstance(options, dict) else 0)


class _SummedGradCAM(GradCAM):
    """The package would stretch each layer's map first, and so blow up those that say nothing."""

    def compute_cam_per_layer(self, images: Tensor, targets: Any, eigen_smooth: bool) -> list[Any]:
        seen = self.activations_and_grads
        maps = [
            self.get_cam_image(images, layer, targets, values.numpy(), gradients.numpy()).clip(0)
            for layer, values, gradients in zip(
                self.target_layers, seen.activations, seen.gradients, strict=True
            )
        ]
        return [scale_cam_image(np.sum(maps, axis=0), tuple(images.shape[2:]))[:, None]]


class _Tapped(nn.Module):
    """The head is linear, so the other branch changes no gradient, and need not run."""

    def __init__(self, network: Network, index: int, taps: int) -> None:
        super().__init__()
        self.network, self._index = network, index
        self.taps = nn.ModuleList(nn.Identity() for _ in range(taps))

    def forward(self, images: Tensor) -> Tensor:
        features = [images.new_zeros(len(images), branch.width) for branch in self.network.branches]
        branch = self.network.branches[self._index]
        features[self._index] = branch.suffix(branch.prefix(images))
        return self.network.head(torch.cat(features, dim=1))


def _through(
    tap: nn.Module, call: int, calls: Iterator[int], layer: nn.Module, inputs: Any, output: Tensor
) -> Tensor:
    """The graph starts here, so frozen layers need none. The copy guards against a later `+=`."""
    return tap(output.detach().requires_grad_()).clone() if next(calls) == call else output


def _lead(target: int, logits: Tensor) -> Tensor:
    """What all logits share decides nothing."""
    return logits[target] - logits.mean()


def _target_layers(branch: Branch, image: Tensor) -> tuple[list[_Output], Callable[..., Tensor]]:
    """And what turns their output into (N, channels, height, width)."""
    backbone, outputs = branch.backbone, _trace(branch, image)
    channels_last = getattr(backbone, "output_fmt", "") == "NHWC"
    names = ("norm",) if getattr(backbone, "global_pool", "") == "avg" else _BEFORE_ATTENTION
    for output in reversed(outputs):
        if len(output.shape) == 3 and output.name in names and not channels_last:
            patches = output.shape[1] - prefix_tokens(backbone)
            if patches > 1 and math.isqrt(patches) ** 2 == patches:
                # A class token gathers in every block, and the last alone often misses the cause.
                alike = [o for o in outputs if (o.name, o.shape) == (output.name, output.shape)]
                chosen = [output] if names == ("norm",) else alike[len(alike) // 2 :]
                return chosen, partial(_tokens_as_grid, math.isqrt(patches))
        elif len(output.shape) == 4 and output.shape[0] == 1 and not output.name.endswith("drop"):
            height, width = output.shape[1:3] if channels_last else output.shape[2:]
            if height == width > 1:
                order = (0, 3, 1, 2) if channels_last else (0, 1, 2, 3)
                return [output], partial(torch.permute, dims=order)
    raise ModelError(
        f"{branch.blueprint.name} has no layer with a grid of features at this image size, so "
        "there is no map to draw. Raise data.image.size, or use a CNN, a ViT or a Swin."
    )


@torch.no_grad()
def _trace(branch: Branch, image: Tensor) -> list[_Output]:
    outputs: list[_Output] = []

    def note(name: str, calls: Iterator[int], layer: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append(_Output(name, layer, next(calls), tuple(getattr(output, "shape", ()))))

    with ExitStack() as hooks:
        for path, layer in branch.backbone.named_modules():
            hook = partial(note, path.rpartition(".")[2], count())
            hooks.enter_context(layer.register_forward_hook(hook))
        branch.suffix(branch.prefix(image))
    return outputs


def _tokens_as_grid(side: int, tokens: Tensor) -> Tensor:
    return tokens[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
