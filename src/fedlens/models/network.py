"""The model: one or more branches, whose features a head classifies or turns into masks."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.models.backbones.base import Blueprint
from fedlens.models.backbones.given_features import with_width
from fedlens.models.branch import Branch
from fedlens.models.case_inputs import CaseInputs
from fedlens.models.checkpoint import (
    FEATURE_MEAN,
    FEATURE_SCALE,
    LESION_HEAD,
    OUTLINE_CUT,
    POOLS_BY_MAX,
    Arrays,
    Checkpoint,
)
from fedlens.models.decoder import FINER, Decoder, mask_head
from fedlens.models.device import seeded
from fedlens.models.lesion_maps import enlargement, stretched
from fedlens.models.readout import Readout
from fedlens.params import Params
from fedlens.params.checks import require_weights
from fedlens.params.model import Feature
from fedlens.params.schedule import Levels, plan_round
from fedlens.seeds import derive_seed


class Outputs(NamedTuple):
    features: Tensor
    """The head's input."""
    logits: Tensor
    embedding: Tensor
    """What an unfamiliar image is known by."""


class LinearHead(nn.Module):
    """From the branches' features, which it standardises, to logits."""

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

    def class_weights(self) -> Tensor:
        """Return what each feature adds to each logit, as (classes, width)."""
        return self.weight / self.feature_scale


class Network(nn.Module):
    outline_cut: Tensor
    """With a lesion head: the peak that a map needs for an outline."""

    pools_by_max: Tensor
    """Where the pooling is fitted: 1 for the maximum, and 0 for the mean."""

    def __init__(
        self, branches: Sequence[Branch], classes: int, inputs: CaseInputs | None = None
    ) -> None:
        super().__init__()
        self.branch, self.inputs = nn.ModuleList(branches), inputs or CaseInputs()
        self.image_width = sum(branch.width for branch in branches)
        """The head's inputs that come before the covariates."""
        self.head = LinearHead(self.image_width + self.inputs.width, classes)
        if self.inputs.pooling == "best":
            self.register_buffer(POOLS_BY_MAX, torch.zeros(()))
        if self.lesion_heads:
            self.register_buffer(OUTLINE_CUT, torch.zeros(()))

    @property
    def branches(self) -> list[Branch]:
        return cast(list[Branch], list(self.branch))

    @property
    def device(self) -> torch.device:
        return self.branches[0].pixel_mean.device

    @property
    def blueprints(self) -> tuple[Blueprint, ...]:
        return tuple(branch.blueprint for branch in self.branches)

    @property
    def by_max(self) -> bool:
        pooling = self.inputs.pooling
        return bool(self.pools_by_max) if pooling == "best" else pooling == "max"

    def forward(self, images: Tensor) -> Tensor:
        """Logits of float RGB images in [0, 1], each by itself and without its covariates."""
        return self.head(self.features(self.alone(images)))

    def alone(self, images: Tensor) -> list[Tensor]:
        """Return what `features` takes, with each number at its mean and no category."""
        usual = [images.new_zeros(len(images), self.inputs.width)] if self.inputs.width else []
        return [*(branch.prefix(images) for branch in self.branches), *usual]

    def features(self, activations: Sequence[Tensor]) -> Tensor:
        """Return the head's input, from each branch's prefix output and any covariates."""
        pairs, covariates = (
            zip(self.branches, activations, strict=False),
            activations[len(self.branch) :],
        )
        return self.joined([branch.suffix(activation) for branch, activation in pairs], covariates)

    def outputs(self, activations: Sequence[Tensor]) -> Outputs:
        """Run the branches at any precision that is set, and the head in float32."""
        features = self.features(activations).float()
        with torch.autocast(self.device.type, enabled=False):
            return Outputs(features, self.head(features), self.embedding(activations, features))

    def extract(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return what `maps` takes, and the `embedding`, from one pass."""
        parts = [(one.readout, one.extract(images)) for one in self.branches if one.readout]
        means = [readout.mean_patches(extracted.summary) for readout, extracted in parts]
        return [extracted.patches for _, extracted in parts], torch.cat(means, dim=1)

    def maps(self, patches: Sequence[Tensor]) -> Tensor:
        """Return (N, labels, size, size). The outline is where the labels' sum is above a half."""
        return stretched(self.lesion_shares(patches), self.outline_cut)

    def lesion_shares(self, patches: Sequence[Tensor]) -> Tensor:
        """Estimate each pixel's share of each label. A hybrid's two heads count alike."""
        size, maps = self.branches[0].image_size, []
        for head, grid in zip(self.lesion_heads.values(), patches, strict=True):
            shares = head.lesion_shares(grid)
            stretch = enlargement(shares.shape[2], size).to(shares.device)
            maps.append(stretch @ shares @ stretch.T)
        return torch.stack(maps).mean(0).relu()

    def joined(self, of_branches: Sequence[Tensor], covariates: Sequence[Tensor]) -> Tensor:
        seen = of_branches if self.inputs.sees_images else [0 * part for part in of_branches]
        emphasis = self.inputs.emphasis(self.image_width)
        return torch.cat([*seen, *(emphasis * part for part in covariates)], dim=1)

    def embedding(self, activations: Sequence[Tensor], features: Tensor) -> Tensor:
        """Return what tells an unfamiliar image: inner blocks' mean patches, or the features."""
        if not self.branches[0].readout:
            return features[:, : self.image_width]
        pairs = zip(self.branches, activations, strict=False)
        return torch.cat([activation[:, branch.width :] for branch, activation in pairs], dim=1)

    @property
    def embedding_width(self) -> int:
        return sum(branch.embedding_width for branch in self.branches)

    def freeze(self, levels: Levels) -> None:
        for branch, level in zip(self.branches, levels, strict=True):
            if branch.level != level:
                branch.freeze(level)

    def freeze_all(self) -> None:
        self.freeze(tuple("full" for _ in self.branches))

    def frozen_columns(self, levels: Levels, rings: bool = True) -> list[slice]:
        """Return each kind of feature of each branch that these levels freeze fully.

        Without `rings`, those of the lesion are only its inside's, which are their first half.
        """
        return [
            part if rings or name != "lesion" else slice(part.start, (part.start + part.stop) // 2)
            for (index, name), part in self.columns.items()
            if levels[index] == "full"
        ]

    @property
    def columns(self) -> dict[tuple[int, Feature], slice]:
        """Where each branch's features of each kind lie in the head's input."""
        columns, start = {}, 0
        for index, branch in enumerate(self.branches):
            for name, width in branch.widths.items():
                columns[index, name], start = slice(start, start + width), start + width
        return columns

    @property
    def feature_kinds(self) -> Arrays:
        """The head's inputs of each kind in `model.features`, as masks. Each has the covariates."""
        kinds = np.array([name for (_, name), part in self.columns.items() for _ in np.r_[part]])
        covariates = np.ones(self.inputs.width, bool)
        return {name: np.append(kinds == name, covariates) for name in self.branches[0].widths}

    @property
    def lesion_heads(self) -> dict[str, Readout]:
        """The lesion heads, by their path in the state dict. A hybrid has one for each branch."""
        readouts = {f"branch.{n}.readout": one.readout for n, one in enumerate(self.branches)}
        return {path: readout for path, readout in readouts.items() if readout and readout.locates}

    @property
    def lesion_channels(self) -> dict[str, int]:
        return {path: head.lesion_weight.shape[1] for path, head in self.lesion_heads.items()}

    def trainable(self) -> dict[str, nn.Parameter]:
        return {key: value for key, value in self.named_parameters() if value.requires_grad}

    def checkpoint(self) -> Checkpoint:
        """Return a copy of all that training can change."""
        state = self.state_dict()
        frozen = {module for branch in self.branches for module in branch.cut.frozen.modules()}
        buffers = [
            f"{path}.{name}"
            for path, module in self.named_modules()
            if module not in frozen and not isinstance(module, Branch | LinearHead | Readout)
            for name, _ in module.named_buffers(recurse=False)
        ]

        def copies(keys: Sequence[str]) -> Arrays:
            return {key: state[key].cpu().numpy().copy() for key in keys if key in state}

        fitted = [f"{path}.{name}" for path in self.lesion_heads for name in LESION_HEAD]
        constants = copies([FEATURE_MEAN, FEATURE_SCALE, *fitted, OUTLINE_CUT, POOLS_BY_MAX])
        return Checkpoint(copies(list(self.trainable())), copies(buffers), constants)

    @torch.no_grad()
    def restore(self, arrays: Arrays) -> None:
        for key, array in arrays.items():
            owner, _, name = key.rpartition(".")
            getattr(self.get_submodule(owner), name).copy_(torch.tensor(array))


class Segmenter(Network):
    """It gives maps, from its branches' lesion heads or else from a decoder."""

    def __init__(self, branches: Sequence[Branch], labels: int) -> None:
        super().__init__(branches, labels)
        self._labels, readouts = labels, [one.readout for one in branches if one.readout]
        channels, self._side = sum(r.channels for r in readouts), max(r.side for r in readouts)
        self.decoder = None if self.lesion_heads else Decoder(channels)
        self.head = mask_head(labels) if self.decoder else nn.Identity()  # type: ignore[assignment]

    @property
    def logits_side(self) -> int:
        return FINER * self._side

    def features(self, activations: Sequence[Tensor]) -> Tensor:
        """Return the decoder's output, from each branch's patches."""
        assert self.decoder
        first, *others = (
            grid if grid.shape[2] == self._side else functional.interpolate(grid, self._side)
            for grid in activations
        )
        return self.decoder(torch.cat([first, *others], dim=1) if others else first)

    def outputs(self, activations: Sequence[Tensor]) -> Outputs:
        """Return the mean patches, which are all that describes a whole image here."""
        embedding = self.embedding(activations, activations[0]).float()
        return Outputs(embedding, embedding.new_zeros(len(embedding), self._labels), embedding)

    def maps(self, patches: Sequence[Tensor]) -> Tensor:
        if self.decoder is None:
            return super().maps(patches)
        size, logits = self.branches[0].image_size, self.head(self.features(patches)).float()
        logits = functional.interpolate(logits, (size, size), mode="bilinear")
        return functional.pad(logits, (0, 0, 0, 0, 1, 0)).softmax(dim=1)[:, 1:]


def build_network(params: Params, classes: int) -> Network:
    model, size = with_width(params), params.data.image.size
    require_weights(model)
    with seeded(derive_seed(params.seed, "weights")):
        labels = classes if params.segments else 1
        branches = [Branch.from_settings(one, model, size, labels) for one in model.branches]
        if params.segments:
            network: Network = Segmenter(branches, classes)
        else:
            network = Network(branches, classes, CaseInputs.of(params))
    network.freeze(plan_round(params, 1).levels)
    return network
