"""Every kind of saliency map that one network allows."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedlens.analysis.grad_cam import grad_cam
from fedlens.analysis.rollout import attention_rollout, is_vit
from fedlens.models.network import Network

_IMAGES_AT_ONCE = 8


def saliency_maps(network: Network, images: Tensor, targets: np.ndarray) -> dict[str, np.ndarray]:
    """By method: (N, size, size), from 0 to 1. A hybrid has maps for each branch."""
    methods: dict[str, Callable[[Tensor, np.ndarray], np.ndarray]] = {}
    families = ["ViT" if is_vit(branch) else "CNN" for branch in network.branches]
    for index, branch in enumerate(network.branches):
        whose = ""
        if len(families) > 1:
            telling = len(set(families)) > 1 and "swin" not in str(branch.blueprint.name)
            whose = f", {families[index]}" if telling else f", branch {index + 1}"
        methods[f"Grad-CAM{whose}"] = partial(grad_cam, network, index)
        if is_vit(branch):
            methods[f"rollout{whose}"] = partial(_rollout, network, index)
    parts = [slice(at, at + _IMAGES_AT_ONCE) for at in range(0, len(images), _IMAGES_AT_ONCE)]
    return {
        name: np.concatenate([method(images[part], targets[part]) for part in parts])
        for name, method in methods.items()
    }


@torch.no_grad()
def probabilities_of(network: Network, images: Tensor) -> np.ndarray:
    logits = torch.cat([network(part) for part in images.split(_IMAGES_AT_ONCE)])
    return logits.cpu().double().softmax(dim=1).numpy()


def _rollout(network: Network, index: int, images: Tensor, targets: np.ndarray) -> np.ndarray:
    return attention_rollout(network.branches[index], images)
