"""Each family of transformers' vision models as a chain of blocks, which ends in its features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class ClassToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


class _Embedding(nn.Module):
    def __init__(self, embeddings: Any, must_ask: bool) -> None:
        """Wrap the embeddings. `must_ask`: whether they fit their positions only when asked."""
        super().__init__()
        embeddings.mask_token = None  # It serves pretraining only, and would travel.
        self.embeddings = embeddings
        self._arguments = {"interpolate_pos_encoding": True} if must_ask else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.embeddings(images, **self._arguments)


class _Layer(nn.Module):
    """An encoder's layer with no mask, and with any rotary positions."""

    def __init__(self, layer: nn.Module, positions: Tensor | None = None) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        rotary = {} if self.positions is None else {"position_embeddings": self.positions}
        return self.layer(tokens, None, **rotary)


def _pool() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _vit(model: Any, size: int) -> list[nn.Module]:
    return [_Embedding(model.embeddings, True), *model.layers, ClassToken(), model.layernorm]


def _dinov2(model: Any, size: int) -> list[nn.Module]:
    first = _Embedding(model.embeddings, False)
    return [first, *model.encoder.layer, ClassToken(), model.layernorm]


def _dinov3(model: Any, size: int) -> list[nn.Module]:
    positions = torch.stack(model.rotary_emb.eval()(torch.zeros(1, 3, size, size)))
    layers = (_Layer(layer, positions) for layer in model.model.layer)
    return [_Embedding(model.embeddings, False), *layers, ClassToken(), model.norm]


def _clip(model: Any, size: int) -> list[nn.Module]:
    first, layers = _Embedding(model.embeddings, True), map(_Layer, model.encoder.layers)
    return [first, model.pre_layrnorm, *layers, ClassToken(), model.post_layernorm]


def _siglip(model: Any, size: int) -> list[nn.Module]:
    first, layers = _Embedding(model.embeddings, True), map(_Layer, model.encoder.layers)
    return [first, *layers, model.post_layernorm, model.head]


def _resnet(model: Any, size: int) -> list[nn.Module]:
    return [model.embedder, *(one for s in model.encoder.stages for one in s.layers), _pool()]


def _convnext(model: Any, size: int) -> list[nn.Module]:
    layers = (one for s in model.encoder.stages for one in (*s.downsampling_layer, *s.layers))
    return [model.embeddings, *layers, _pool(), model.layernorm]


def _efficientnet(model: Any, size: int) -> list[nn.Module]:
    encoder = model.encoder
    top = nn.Sequential(encoder.top_conv, encoder.top_bn, encoder.top_activation)
    return [model.embeddings, *encoder.blocks, top, _pool()]


def _mobilenet(model: Any, size: int) -> list[nn.Module]:
    return [model.conv_stem, *model.layer, model.conv_1x1, _pool()]


Chain = Callable[[Any, int], list[nn.Module]]
VITS: dict[str, Chain] = {
    "vit": _vit,
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
    "clip_vision_model": _clip,
    "siglip_vision_model": _siglip,
}
FAMILIES: dict[str, Chain] = VITS | {
    "resnet": _resnet,
    "regnet": _resnet,
    "convnext": _convnext,
    "convnextv2": _convnext,
    "efficientnet": _efficientnet,
    "mobilenet_v2": _mobilenet,
}
