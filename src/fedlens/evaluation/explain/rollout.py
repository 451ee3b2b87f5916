"""Attention rollout for a ViT: Abnar and Zuidema 2020. It is the same for every class."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from timm.models import Eva, VisionTransformer
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedlens.models.backbones.transformers_models import Transformer
from fedlens.models.branch import Branch
from fedlens.models.grids import prefix_tokens


def is_vit(branch: Branch) -> bool:
    return isinstance(branch.backbone, VisionTransformer | Eva | Transformer)


@torch.no_grad()
def attention_rollout(branch: Branch, images: Tensor) -> np.ndarray:
    """Return (N, size, size), from 0 to 1: how much of each patch reaches the output."""
    backbone = branch.backbone
    for module in backbone.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True  # The same result, by the call that is watched below.
    with _Rolling() as rolling:
        branch.suffix(branch.prefix(images))
    assert rolling.flow is not None
    skipped = prefix_tokens(backbone)
    by_token = getattr(backbone, "global_pool", "token") == "token"
    reach = (rolling.flow[:, 0] if by_token else rolling.flow[:, skipped:].mean(dim=1))[:, skipped:]
    side = math.isqrt(reach.shape[1])
    reach = reach - reach.amin(dim=1, keepdim=True)
    grid = (reach / reach.amax(dim=1, keepdim=True).clamp(min=1e-30)).view(-1, 1, side, side)
    return functional.interpolate(grid, images.shape[2:], mode="bilinear")[:, 0].cpu().numpy()


class _Rolling(TorchFunctionMode):
    """Neither library returns the attention weights, but both make this one call."""

    flow: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            queries, keys = args[:2]
            if queries.shape[2] == keys.shape[2]:  # Not a pooling head's single query.
                scale = kwargs.get("scale") or queries.shape[-1] ** -0.5
                attention = (queries @ keys.transpose(2, 3) * scale).softmax(dim=-1).mean(dim=1)
                step = (attention + torch.eye(keys.shape[2], device=keys.device)) / 2
                self.flow = step if self.flow is None else step @ self.flow
        return function(*args, **kwargs)
