"""One backbone, cut into a frozen prefix and a trainable suffix."""

import hashlib
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedlens.errors import ModelError
from fedlens.models import backbones
from fedlens.models.backbones import Blueprint
from fedlens.models.backbones.base import IMAGENET_MEAN, IMAGENET_STD
from fedlens.models.freezing import Cut, cut_backbone
from fedlens.params.model import BranchSettings, Freeze
from fedlens.storage.files import signature

_PIXEL_STATISTICS = {"imagenet": (IMAGENET_MEAN, IMAGENET_STD), "none": (0.0, 1.0)}


class Branch(nn.Module):
    """It takes RGB from 0 to 1."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, blueprint: Blueprint, image_size: int) -> None:
        super().__init__()
        self.blueprint, self.image_size = blueprint, image_size
        self.backbone: Any = backbones.create_backbone(blueprint, image_size)
        self.width = self._measure_width()
        self.register_buffer("pixel_mean", torch.zeros(3, 1, 1))
        self.register_buffer("pixel_std", torch.ones(3, 1, 1))
        self._cuts: dict[Freeze, Cut] = {}
        self.freeze("none")

    @classmethod
    def from_settings(cls, settings: BranchSettings, normalize: str, image_size: int) -> Self:
        branch = cls(backbones.blueprint_of(settings), image_size)
        backbones.load_weights(branch.backbone, settings)
        statistics = _PIXEL_STATISTICS.get(normalize)
        mean, std = statistics or backbones.pixel_statistics(branch.backbone, settings)
        branch.pixel_mean.copy_(torch.tensor(mean).view(-1, 1, 1))
        branch.pixel_std.copy_(torch.tensor(std).view(-1, 1, 1))
        return branch

    @torch.no_grad()
    def _measure_width(self) -> int:
        name, size = self.blueprint.name, self.image_size
        try:
            features = self.backbone.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ModelError(
                f"{name} cannot take RGB images of {size} px ({error}). Raise data.image.size."
            ) from error
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise ModelError(
                f"{name} must give one vector for each image. End it with pooling and nn.Flatten()."
            )
        return features.shape[1]

    def freeze(self, level: Freeze) -> None:
        if level not in self._cuts:
            self._cuts[level] = cut_backbone(self.backbone, level, self.image_size)
        self.level, self.cut = level, self._cuts[level]
        self.requires_grad_(True)
        self.cut.frozen.requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        if self.level == "full":  # Walking the backbone would cost more than a step of the head.
            self.training = mode
            if self.backbone.training:
                self.backbone.eval()
        else:
            super().train(mode)
            self.cut.frozen.eval()
        return self

    def prefix(self, images: Tensor) -> Tensor:
        return self.cut.frozen((images - self.pixel_mean) / self.pixel_std)

    def suffix(self, activation: Tensor) -> Tensor:
        return self.cut.rest(activation)

    def prefix_digest(self) -> str:
        """Stands for the settings and weights that the prefix's output depends on."""
        digest = hashlib.sha256(signature(self.blueprint, self.level).encode())
        scaling = {"pixel_mean": self.pixel_mean, "pixel_std": self.pixel_std}
        for key, tensor in (scaling | self.cut.frozen.state_dict()).items():
            digest.update(key.encode())
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:32]
