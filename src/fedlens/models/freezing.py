"""Cutting a backbone, between two blocks, into a frozen prefix and a trainable suffix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fedlens.errors import ModelError
from fedlens.models.backbones.base import Backbone
from fedlens.params.model import Freeze

FROZEN_SHARE = {"early": 0.25, "partial": 0.5, "most": 0.75}
_HEAD_CHILDREN = ("global_pool", "attn_pool", "fc_norm", "head_drop", "head")
_EMBEDDING_CHILDREN = ("patch_embed", "pos_drop", "patch_drop", "norm_pre")


@dataclass(frozen=True)
class Cut:
    frozen: nn.Module
    """The prefix. It shares its modules with the backbone."""
    rest: Callable[[Tensor], Tensor]
    """From the prefix's output to the backbone's features."""


def cut_backbone(backbone: Any, freeze: Freeze, image_size: int) -> Cut:
    if freeze == "none":
        return Cut(nn.Identity(), backbone)
    if freeze == "full":
        return Cut(backbone, nn.Identity())
    steps = blocks_of(backbone)
    # A norm or activation stays with the layer before it.
    starts = [i for i, step in enumerate(steps) if count_layers(step)][1:]
    before = [0, *accumulate(count_layers(step) for step in steps)]
    target = FROZEN_SHARE[freeze] * count_layers(backbone)
    position = min(starts, key=lambda i: abs(before[i] - target), default=0)
    suffix = nn.Sequential(*steps[position:])
    pool = nn.Identity() if isinstance(backbone, Backbone) else partial(_pool, backbone)
    cut = Cut(nn.Sequential(*steps[:position]), lambda activation: pool(suffix(activation)))
    if not (position and _equals_backbone(cut, backbone, image_size)):
        raise ModelError(
            f"{type(backbone).__name__} is not a plain chain of blocks, so it cannot be cut at "
            f"'{freeze}'. Set model.freeze to full or none, or choose another backbone."
        )
    return cut


def _pool(backbone: Any, activation: Tensor) -> Tensor:
    return backbone.forward_head(activation, pre_logits=True)


def count_layers(module: nn.Module) -> int:
    return sum(isinstance(part, nn.Conv2d | nn.Linear) for part in module.modules())


def blocks_of(backbone: Any, open_lists: bool = True) -> list[nn.Module]:
    """List the modules before the head, in the order in which timm defines and runs them."""
    if isinstance(backbone, Backbone):
        return list(backbone.blocks)
    is_vit = hasattr(backbone, "_pos_embed")
    steps: list[nn.Module] = [_TokenEmbedding(backbone)] if is_vit else []
    for name, child in backbone.named_children():
        if name in _HEAD_CHILDREN:
            break
        if not (is_vit and name in _EMBEDDING_CHILDREN):
            steps += _unpack(child, open_lists)
    return steps


def _unpack(module: nn.Module, open_lists: bool) -> list[nn.Module]:
    is_stage = [name for name, _ in module.named_children()] == ["downsample", "blocks"]
    is_list = open_lists and isinstance(module, nn.ModuleList)
    if is_stage or is_list or type(module).forward is nn.Sequential.forward:
        return [step for child in module.children() for step in _unpack(child, open_lists)]
    return [module]


class _TokenEmbedding(nn.Module):
    """What a ViT does before its first block, which is not one module there."""

    def __init__(self, vit: Any) -> None:
        super().__init__()
        parts = (getattr(vit, name, None) for name in _EMBEDDING_CHILDREN)
        self.parts = nn.ModuleList(part or nn.Identity() for part in parts)
        self.tokens = nn.ParameterList(vit.parameters(recurse=False))
        self.add_positions = vit._pos_embed

    def forward(self, images: Tensor) -> Tensor:
        patches, _, drop_patches, norm = self.parts
        return norm(drop_patches(self.add_positions(patches(images))))


@torch.no_grad()
def _equals_backbone(cut: Cut, backbone: Any, image_size: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(1, 3, image_size, image_size, generator=generator)
    probe = probe.to(next(backbone.parameters()).device)
    expected = backbone.eval()(probe)
    try:
        return torch.allclose(cut.rest(cut.frozen(probe)), expected, rtol=1e-4, atol=1e-7)
    except (RuntimeError, TypeError, ValueError, AttributeError, AssertionError):
        return False
