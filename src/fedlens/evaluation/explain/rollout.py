"""Attention rollout for a ViT: Abnar and Zuidema 2020. It is the same for every class."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedlens.models.branch import Branch
from fedlens.models.grids import prefix_tokens


class Rollout(TorchFunctionMode):
    """Records a ViT's attention while it runs. No library returns it, but all make one call."""

    def __init__(self, branch: Branch) -> None:
        super().__init__()
        self._branch, self._attentions = branch, list[Tensor]()
        for module in branch.backbone.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = True  # The same result, by the call that is watched.

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            queries, keys = (tensor.detach() for tensor in args[:2])
            if queries.shape[2] == keys.shape[2]:  # Not a pooling head's single query.
                scale = kwargs.get("scale") or queries.shape[-1] ** -0.5
                attention = (queries * scale @ keys.transpose(2, 3)).softmax(dim=-1)
                self._attentions.append(attention.mean(dim=1))
        return function(*args, **kwargs)

    def maps(self) -> np.ndarray:
        """Return (N, size, size), from 0 to 1: how much of each patch has reached the output."""
        backbone, size = self._branch.backbone, self._branch.image_size
        skipped = prefix_tokens(backbone)
        by_token = getattr(backbone, "global_pool", "token") == "token"
        # One row of the product of all layers' steps, so it is taken from the last layer back.
        reach = torch.zeros_like(self._attentions[-1][:, :1])
        reach[..., slice(1) if by_token else slice(skipped, None)] = 1
        for attention in reversed(self._attentions):
            reach = (reach @ attention + reach) / 2
        reach = reach[:, 0, skipped:] - reach[:, :, skipped:].amin(dim=2)
        side = math.isqrt(reach.shape[1])
        grid = (reach / reach.amax(dim=1, keepdim=True).clamp(min=1e-30)).view(-1, 1, side, side)
        return functional.interpolate(grid, size, mode="bilinear")[:, 0].cpu().numpy()
