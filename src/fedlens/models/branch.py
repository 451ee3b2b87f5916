"""One backbone, cut into a frozen prefix and a trainable suffix."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedlens.errors import ModelError
from fedlens.models import backbones
from fedlens.models.backbones import Blueprint
from fedlens.models.backbones.base import IMAGENET_MEAN, IMAGENET_STD
from fedlens.models.freezing import Cut, blocks_of, count_layers, cut_backbone
from fedlens.models.grids import LayerCall, LayerOutput, last_grid, layer_output, trace_grids
from fedlens.models.readout import Extracted, Readout, blocks_to_read, extract
from fedlens.params.model import LAST_ONLY, BranchSettings, Feature, Freeze, Model
from fedlens.storage.files import signature

_PIXEL_STATISTICS = {"imagenet": (IMAGENET_MEAN, IMAGENET_STD), "none": (0.0, 1.0)}


class Branch(nn.Module):
    """It takes RGB from 0 to 1."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        blueprint: Blueprint,
        image_size: int,
        features: Sequence[Feature] = LAST_ONLY,
        lesion_contrast: bool = False,
        labels: int = 1,
    ) -> None:
        super().__init__()
        self.blueprint, self.image_size = blueprint, image_size
        self.backbone: Any = backbones.create_backbone(blueprint, image_size)
        self.widths: dict[Feature, int] = {"last": self._measure_width()}
        self.register_buffer("pixel_mean", torch.zeros(3, 1, 1))
        self.register_buffer("pixel_std", torch.ones(3, 1, 1))
        self.readout = (
            None
            if tuple(features) == LAST_ONLY
            else self._create_readout(features, lesion_contrast, labels)
        )
        self.widths = self.readout.widths if self.readout else self.widths
        self.width = sum(self.widths.values())
        self._cuts: dict[Freeze, Cut] = {}
        self.freeze("full" if self.readout else "none")

    @classmethod
    def from_settings(
        cls, settings: BranchSettings, model: Model, image_size: int, labels: int = 1
    ) -> Self:
        branch = cls(
            backbones.blueprint_of(settings),
            image_size,
            model.features,
            model.lesion_contrast,
            labels,
        )
        backbones.load_weights(branch.backbone, settings)
        statistics = _PIXEL_STATISTICS.get(model.normalize)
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

    @torch.no_grad()
    def _create_readout(self, features: Sequence[Feature], contrast: bool, labels: int) -> Readout:
        size = self.image_size
        if not self.blocks:
            raise ModelError(
                f"{self.blueprint.name} has no block with a grid of features at {size} px. Raise "
                "data.image.size, or set model.features to last."
            )
        outputs = self.inner_layers(torch.zeros(1, 3, size, size), blocks_to_read(self.blocks))
        return Readout(features, *outputs, contrast, labels)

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

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.pixel_mean) / self.pixel_std

    def forward(self, images: Tensor) -> Tensor:
        """Return its features, past any cut."""
        if self.readout:
            return self.readout(self.extract(images))
        return self.backbone(self.normalised(images))

    def prefix(self, images: Tensor) -> Tensor:
        if self.readout:
            summary, patches = self.extract(images)
            return self.readout.activation(summary, patches.half().float())  # As in the cache.
        return self.cut.frozen(self.normalised(images))

    def extract(self, images: Tensor) -> Extracted:
        return extract(*self.inner_layers(images, blocks_to_read(self.blocks)))

    def suffix(self, activation: Tensor) -> Tensor:
        return activation[:, : self.width] if self.readout else self.cut.rest(activation)

    @property
    def embedding_width(self) -> int:
        columns = self.readout.mean_patch_columns if self.readout else [slice(0, self.width)]
        return sum(part.stop - part.start for part in columns)

    def patch_grid(self, images: Tensor) -> Tensor | None:
        """Return (N, channels, height, width) of the last layer; None if the image is too small."""
        return last_grid(self.backbone, self.normalised(images))

    @cached_property
    def grid_layers(self) -> list[LayerCall]:
        """Each use of a layer that gives a grid, in order."""
        size, modes = self.image_size, [(m, m.training) for m in self.backbone.modules()]
        calls = trace_grids(self.backbone.eval(), self.pixel_mean.new_zeros(1, 3, size, size))
        for module, training in modes:
            module.training = training
        return calls

    @cached_property
    def blocks(self) -> list[str]:
        """The paths that `inner_layers` takes, from the first block to the last."""
        weighted = {block for block in blocks_of(self.backbone) if count_layers(block)}
        return list(dict.fromkeys(c.path for c in self.grid_layers if c.layer in weighted))

    def inner_layers(
        self, images: Tensor, blocks: Sequence[str]
    ) -> tuple[Tensor, list[LayerOutput]]:
        """Return the backbone's output and that of each of these blocks, from one pass."""
        outputs: dict[nn.Module, Tensor] = {}

        def keep(block: nn.Module, inputs: Any, output: Tensor) -> None:
            outputs[block] = output.clone()  # The next layer may work in place.

        modules = [self.backbone.get_submodule(path) for path in blocks]
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(keep))
            last = self.backbone(self.normalised(images))
        return last, [layer_output(self.backbone, outputs[module]) for module in modules]

    def prefix_digest(self) -> str:
        """Stands for the settings and weights that the prefix's output depends on."""
        digest = hashlib.sha256(signature(self.blueprint, self.level).encode())
        scaling = {"pixel_mean": self.pixel_mean, "pixel_std": self.pixel_std}
        for key, tensor in (scaling | self.cut.frozen.state_dict()).items():
            digest.update(key.encode())
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:32]
