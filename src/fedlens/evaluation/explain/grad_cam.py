"""Grad-CAM (Selvaraju et al. 2017) for one branch of a network, whatever its family."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import scale_cam_image
from torch import Tensor, nn

from fedlens.errors import ModelError
from fedlens.models.branch import Branch
from fedlens.models.grids import LayerCall, as_grid
from fedlens.models.network import Network

_BEFORE_ATTENTION = ("norm1", "layernorm_before", "layer_norm1")


def grad_cam(network: Network, index: int, images: Tensor, targets: np.ndarray) -> np.ndarray:
    """Map what speaks for each image's target class over the others, as (N, size, size) to 1."""
    outputs = _target_layers(branch := network.branches[index])
    model = _Tapped(network.requires_grad_(False), index, len(outputs))
    cam = _SummedGradCAM(model, list(model.taps), partial(as_grid, branch.backbone))
    with ExitStack() as hooks, torch.enable_grad():
        for output, tap in zip(outputs, model.taps, strict=True):
            hook = partial(_through, tap, output.call, count())
            hooks.enter_context(output.layer.register_forward_hook(hook))
        return cam(images, [partial(_lead, int(target)) for target in targets])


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
    def __init__(self, network: Network, index: int, taps: int) -> None:
        super().__init__()
        self.network, self._index = network, index
        self.taps = nn.ModuleList(nn.Identity() for _ in range(taps))

    def forward(self, images: Tensor) -> Tensor:
        # Under a linear head the other branch changes no gradient, and need not run.
        features = [
            images.new_zeros(len(images), branch.width) if index != self._index else branch(images)
            for index, branch in enumerate(self.network.branches)
        ]
        return self.network.head(torch.cat(features, dim=1))


def _through(
    tap: nn.Module, call: int, calls: Iterator[int], layer: nn.Module, inputs: Any, output: Tensor
) -> Tensor:
    """Start the graph at a layer's output, so that frozen layers need none.

    The copy guards against a later `+=`.
    """
    return tap(output.detach().requires_grad_()).clone() if next(calls) == call else output


def _lead(target: int, logits: Tensor) -> Tensor:
    """Return the target's lead over the other logits. What they all share decides nothing."""
    return logits[target] - logits.mean()


def _target_layers(branch: Branch) -> list[LayerCall]:
    def name(output: LayerCall) -> str:
        return output.path.rpartition(".")[2]

    outputs = branch.grid_layers
    if branch.readout and "last" not in branch.widths:  # Nothing after the last block counts.
        end = max(at for at, output in enumerate(outputs) if output.path == branch.blocks[-1])
        outputs = outputs[: end + 1]
    averages = getattr(branch.backbone, "global_pool", "") == "avg" and not branch.readout
    names = ("norm",) if averages else _BEFORE_ATTENTION
    for output in reversed(outputs):
        if len(output.shape) == 3 and name(output) in names:
            # A class token gathers in every block, and the last alone often misses the cause.
            alike = [o for o in outputs if (name(o), o.shape) == (name(output), output.shape)]
            return [output] if names == ("norm",) else alike[len(alike) // 2 :]
        if len(output.shape) == 4 and not name(output).endswith("drop"):
            return [output]
    raise ModelError(
        f"{branch.blueprint.name} has no layer with a grid of features at this image size, so "
        "there is no map to draw. Raise data.image.size, or use a CNN, a ViT or a Swin."
    )
