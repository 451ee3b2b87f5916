"""The model: one or more branches, whose features one linear head classifies."""

import hashlib
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from fedlens.errors import ModelError
from fedlens.models.backbones import create_backbone, load_weights
from fedlens.models.checkpoint import FEATURE_MEAN, FEATURE_SCALE, Arrays, Checkpoint
from fedlens.models.freezing import cut_backbone
from fedlens.params.schema import Freeze, Params
from fedlens.seeds import derive_seed


class Branch(nn.Module):
    """A backbone that takes RGB in [0, 1], cut into a frozen prefix and a trainable suffix."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, name: str, image_size: int) -> None:
        super().__init__()
        self.name, self.image_size = name, image_size
        self.backbone: Any = create_backbone(name, image_size)
        self.width: int = getattr(self.backbone, "head_hidden_size", self.backbone.num_features)
        for statistic in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[statistic])
            self.register_buffer(f"pixel_{statistic}", values.view(-1, 1, 1))
        self.freeze("none")

    def freeze(self, level: Freeze) -> None:
        self.level = level
        self.cut = cut_backbone(self.backbone, level, self.image_size)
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
        """Stands for everything in this branch that the prefix's output depends on."""
        digest = hashlib.sha256(self.name.encode())
        scaling = {"pixel_mean": self.pixel_mean, "pixel_std": self.pixel_std}
        for key, tensor in (scaling | self.cut.frozen.state_dict()).items():
            digest.update(key.encode())
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()[:32]


class Head(nn.Module):
    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("feature_mean", torch.zeros(width))
        self.register_buffer("feature_scale", torch.ones(width))
        # A random start is noise that a few rounds on a few images never unlearn.
        self.weight = nn.Parameter(torch.zeros(classes, width))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        standardized = (features - self.feature_mean) / self.feature_scale
        return nn.functional.linear(standardized, self.weight, self.bias)


class Network(nn.Module):
    def __init__(self, branches: Sequence[Branch], classes: int) -> None:
        super().__init__()
        self.branch = nn.ModuleList(branches)
        self.head = Head(sum(branch.width for branch in branches), classes)

    @property
    def branches(self) -> list[Branch]:
        return cast(list[Branch], list(self.branch))

    def forward(self, images: Tensor) -> Tensor:
        """Logits of float RGB images in [0, 1]."""
        return self.head(self.features([branch.prefix(images) for branch in self.branches]))

    def features(self, activations: Sequence[Tensor]) -> Tensor:
        """The head's input, from each branch's prefix output."""
        pairs = zip(self.branches, activations, strict=True)
        return torch.cat([branch.suffix(activation) for branch, activation in pairs], dim=1)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {key: value for key, value in self.named_parameters() if value.requires_grad}

    def checkpoint(self) -> Checkpoint:
        """A copy of all that training can change."""
        state = self.state_dict()
        frozen = {module for branch in self.branches for module in branch.cut.frozen.modules()}
        buffers = [
            f"{path}.{name}"
            for path, module in self.named_modules()
            if module not in frozen and not isinstance(module, Branch | Head)
            for name, _ in module.named_buffers(recurse=False)
        ]

        def copies(keys: Sequence[str]) -> Arrays:
            return {key: state[key].cpu().numpy().copy() for key in keys if key in state}

        return Checkpoint(
            copies(list(self.trainable())), copies(buffers), copies([FEATURE_MEAN, FEATURE_SCALE])
        )

    @torch.no_grad()
    def restore(self, arrays: Arrays) -> None:
        for key, array in arrays.items():
            owner, _, name = key.rpartition(".")
            getattr(self.get_submodule(owner), name).copy_(torch.tensor(array))


def to_input(pixels: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """uint8 (size, size, 3) images as the network's input."""
    return torch.from_numpy(np.stack(pixels)).to(device).permute(0, 3, 1, 2) / 255


def build_network(params: Params, classes: int) -> Network:
    settings, size = params.model, params.data.image.size
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(params.seed, "weights"))
        branch = Branch(settings.backbone, size)
    if settings.weights != "random":
        load_weights(branch.backbone, settings)
    try:
        with torch.no_grad():
            branch.backbone.eval()(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError) as error:
        raise ModelError(
            f"{settings.backbone} cannot take images of {size} px ({error}). Raise data.image.size."
        ) from error
    branch.freeze(settings.freeze)
    return Network([branch], classes)
