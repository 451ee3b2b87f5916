"""One backbone, cut into a frozen prefix and a trainable suffix."""

import hashlib
import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

import torch
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from fedlens.errors import ModelError
from fedlens.models.backbones import BackboneSource, create_backbone
from fedlens.models.backbones.base import INPUT_SIZE, Blueprint
from fedlens.models.freezing import Cut, blocks_of, count_layers, cut_backbone
from fedlens.models.grids import (
    LayerCall,
    LayerOutput,
    last_grid,
    layer_output,
    prefix_tokens,
    side_of,
    trace_grids,
)
from fedlens.models.kernels import run_frozen
from fedlens.models.readout import Extracted, Readout, blocks_to_read, extract
from fedlens.params.model import LAST_ONLY, BranchSettings, Feature, Freeze, Model
from fedlens.plugins import is_plugin
from fedlens.storage.files import signature

BLOCK_SEARCH = 2
"""The version of how blocks are found. A stored head keeps the one that it was fitted with.

Version 1 misses the blocks in a `ModuleList`, and those whose tokens lack the class token.
"""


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
        backbone: nn.Module | None = None,
        block_search: int = BLOCK_SEARCH,
    ) -> None:
        """Build it with random weights, or around a `backbone` that was made from the blueprint."""
        super().__init__()
        self.blueprint, self.image_size, self.block_search = blueprint, image_size, block_search
        self.input_size = blueprint.input_size(image_size)
        self.backbone: Any = backbone or create_backbone(blueprint, self.input_size)
        self.licence: str | None = None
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
        source = BackboneSource(settings)
        blueprint, size = source.blueprint, source.blueprint.input_size(image_size)
        backbone = create_backbone(blueprint, size)
        if size % (patch := _patch_size(backbone)) and not is_plugin(blueprint.name):
            size = math.ceil(size / patch) * patch  # Or two edges of each image would be cut off.
            blueprint = blueprint._replace(options=blueprint.options | {INPUT_SIZE: size})
            backbone = create_backbone(blueprint, size)
        source.load_weights(backbone)
        branch = cls(blueprint, image_size, model.features, model.lesion_contrast, labels, backbone)
        statistics, branch.licence = source.pixel_statistics(backbone), source.licence
        branch.pixel_mean.copy_(torch.tensor(statistics.mean).view(-1, 1, 1))
        branch.pixel_std.copy_(torch.tensor(statistics.std).view(-1, 1, 1))
        return branch

    @torch.no_grad()
    def _measure_width(self) -> int:
        name, size = self.blueprint.name, self.input_size
        try:
            features = self.backbone.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            remedy = "Raise data.image.size."
            if "channel" in str(error):
                remedy = "For a model of one channel, give its features in a table."
            raise ModelError(
                f"{name} cannot take RGB images of {size} px ({error}). {remedy}"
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
            self._cuts[level] = cut_backbone(self.backbone, level, self.input_size)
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

    @property
    def is_vit(self) -> bool:
        backbone = self.backbone
        return isinstance(backbone, VisionTransformer | Eva) or getattr(backbone, "is_vit", False)

    def frozen_output(self, images: Tensor) -> Tensor:
        """Return `prefix` as quickly as this machine can, and with no gradient."""
        return run_frozen(lambda some: [self.prefix(some)], images, self.is_vit)[0]

    def normalised(self, images: Tensor) -> Tensor:
        if (size := self.input_size) != self.image_size:
            shrinks = size < self.image_size
            images = functional.interpolate(images, size, mode="bilinear", antialias=shrinks)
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
        size, modes = self.input_size, [(m, m.training) for m in self.backbone.modules()]
        calls = trace_grids(self.backbone.eval(), self.pixel_mean.new_zeros(1, 3, size, size))
        for module, training in modes:
            module.training = training
        return calls

    @cached_property
    def blocks(self) -> list[str]:
        """The paths that `inner_layers` takes, from the first block to the last."""
        backbone, calls, is_first = self.backbone, self.grid_layers, self.block_search == 1
        if is_first:
            prefix = prefix_tokens(backbone)
            calls = [c for c in calls if len(c.shape) == 4 or side_of(c.shape[1] - prefix)]
        weighted = {block for block in blocks_of(backbone, not is_first) if count_layers(block)}
        return list(dict.fromkeys(call.path for call in calls if call.layer in weighted))

    def inner_layers(
        self, images: Tensor, blocks: Sequence[str]
    ) -> tuple[Tensor, list[LayerOutput]]:
        """Return the backbone's output and that of each of these blocks, from one pass."""
        outputs, thread = dict[nn.Module, Tensor](), threading.get_ident()

        def keep(block: nn.Module, inputs: Any, output: Tensor) -> None:
            if threading.get_ident() == thread:  # Others may be running other images.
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


def _patch_size(backbone: nn.Module) -> int:
    """Return the side of the patches that its first layer cuts an image into, or else 1."""
    first = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    return first.stride[0] if first and first.stride == first.kernel_size else 1
