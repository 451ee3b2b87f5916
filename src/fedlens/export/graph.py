"""What is exported: one image's pixels in; probabilities, a decision, maps and doubts out."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.export.answers import answer_module, encoded_covariates
from fedlens.models.branch import Branch
from fedlens.models.limits import AbstentionThresholds, RejectionHead
from fedlens.models.measures import measure
from fedlens.models.network import Network, Outputs
from fedlens.models.readout import Extracted, blocks_to_read, extract, normalised_tokens
from fedlens.params.data import Image
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import Target

_STEP = 0.01


class Mapped(NamedTuple):
    features: Tensor
    shares: Tensor | None
    """(1, features, side, side)."""
    patches: Tensor | None = None
    """What its lesion head takes."""
    mean_patches: Tensor | None = None


Reader = Callable[[Branch, Tensor], Mapped]


@torch.no_grad()
def reader_for(branch: Branch, images: Tensor) -> Reader:
    """Return the first that gives this branch's own features."""
    if branch.readout:
        return _by_inner_layers
    expected = branch(images)
    for reader in (_by_pooling, _by_tokens):
        try:
            features, shares, *_ = reader(branch, images)
        except (AssertionError, AttributeError, IndexError, RuntimeError):
            continue
        fits = shares is not None and features.shape == expected.shape == shares.shape[:2]
        if fits and (features - expected).abs().max() <= 1e-4 * expected.abs().max():
            return reader
    return without_map


def without_map(branch: Branch, images: Tensor) -> Mapped:
    return Mapped(branch(images), None)


def _by_pooling(branch: Branch, images: Tensor) -> Mapped:
    """Grad-CAM, for a backbone that ends in average pooling."""
    backbone, grid = branch.backbone, branch.patch_grid(images)
    assert grid is not None
    if not hasattr(backbone, "norm_head"):
        return Mapped(grid.mean((2, 3)), grid)
    # MobileNet V3 and V4 go on after pooling: a linear layer, then a function of each feature.
    layer = backbone.conv_head
    grid = functional.conv2d(grid, layer.weight)
    pooled = grid.mean((2, 3), keepdim=True)
    if layer.bias is not None:
        pooled = pooled + layer.bias[:, None, None]
    below, at, above = (backbone.act2(backbone.norm_head(pooled + n * _STEP)) for n in (-1, 0, 1))
    return Mapped(at.flatten(1), grid * ((above - below) / (2 * _STEP)))


def _by_tokens(branch: Branch, images: Tensor) -> Mapped:
    """Map a ViT by putting each patch's token in the place of the class token."""
    features, [(grid, _)] = branch.inner_layers(images, branch.blocks[-1:])
    last_norm = [layer for layer in branch.backbone.modules() if isinstance(layer, nn.LayerNorm)][
        -1
    ]
    tokens = normalised_tokens(grid) * last_norm.weight[:, None, None]
    return Mapped(features, tokens - tokens.mean((2, 3), keepdim=True))


def _by_inner_layers(branch: Branch, images: Tensor) -> Mapped:
    """Means of patches are split up exactly, and a class token as in `_by_tokens`."""
    readout = branch.readout
    assert readout
    last, layers = branch.inner_layers(images, blocks_to_read(branch.blocks))
    summary, patches = extract(last, layers)
    side, by_kind = patches.shape[2], {}
    if "last" in readout.widths:
        by_kind["last"] = [patches.new_zeros(1, last.shape[1], side, side)]
    grids = [[g] if token is None else [normalised_tokens(g)] * 2 for g, token in layers]
    by_kind["layers"] = [_resized(grid, side) for own in grids for grid in own]
    if readout.locates:
        weights = readout.weights(patches).reshape(1, 2, side, side) * side**2
        by_kind["lesion"] = [patches * weights[:, :1], patches * weights[:, 1:]]
    shares = torch.cat([grid for name in readout.widths for grid in by_kind[name]], dim=1)
    features = readout(Extracted(summary, patches))
    centred = shares - shares.mean((2, 3), keepdim=True)
    return Mapped(
        features, centred, patches if readout.locates else None, readout.mean_patches(summary)
    )


def _resized(grid: Tensor, side: int) -> Tensor:
    return grid if grid.shape[2] == side else functional.interpolate(grid, side, mode="bilinear")


INPUT, COVARIATES, HEAT_MAP, LABEL_MAPS = "image", "covariates", "heat_map", "label_maps"
LESION, REJECT_REASONS, PLAUSIBLE = "lesion", "doubts", "plausible"
FEW_WEIGHTS = 10_000
"""Fewer weights than this save nothing worth their error. That spares the first layer."""


class Graph(nn.Module):
    """It takes (1, 3, size, size): RGB from 0 to 255, already fitted to the square.

    A model with covariates also takes those, as (1, their number).
    """

    mapped: int | None = None
    """The branch that the heat map is of."""

    def __init__(self, network: Network, image: Image, limits: AbstentionThresholds | None) -> None:
        super().__init__()
        self.network = network.cpu().eval().requires_grad_(False)
        self._stretches, self.checks = image.intensity == "minmax", limits and RejectionHead(limits)
        ramp = torch.linspace(0, 255, 3 * image.size**2)
        self.example = ramp.view(1, image.size, image.size, 3).permute(0, 3, 1, 2).contiguous()
        if network.lesion_heads:
            network.maps(network.extract(self.example / 255)[0])  # It keeps constants to trace.
        self.eval()

    @property
    @abstractmethod
    def outputs(self) -> list[str]: ...

    @property
    def inputs(self) -> dict[str, Tensor]:
        """An example of each."""
        count = len(self.network.inputs.covariates)
        return {INPUT: self.example} | ({COVARIATES: torch.zeros(1, count)} if count else {})

    def _scaled(self, pixels: Tensor) -> Tensor:
        if not self._stretches:
            return pixels / 255
        images = pixels - pixels.amin((1, 2, 3), keepdim=True)
        return images / images.amax((1, 2, 3), keepdim=True).clamp(min=1)


class MaskGraph(Graph):
    @property
    def outputs(self) -> list[str]:
        return [LABEL_MAPS, LESION, *[REJECT_REASONS] * bool(self.checks)]

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        patches, embedding = self.network.extract(self._scaled(pixels))
        maps, seen = self.network.maps(patches), Outputs(embedding, embedding, embedding)
        return maps, maps.sum(1), *(self.checks(measure(pixels), seen) if self.checks else ())


class DecisionGraph(Graph):
    mix: Tensor

    def __init__(
        self,
        network: Network,
        image: Image,
        rule: DecisionRule,
        target: Target,
        limits: AbstentionThresholds | None = None,
    ) -> None:
        super().__init__(network, image, limits)
        self.decision = answer_module(target, rule).eval()
        weights, branches = network.head.class_weights(), network.branches
        self._readers = [reader_for(branch, self.example / 255) for branch in branches]
        with_map = (n for n, reader in enumerate(self._readers) if reader is not without_map)
        self.mapped = next(with_map, None)
        # As in Grad-CAM here: what all classes share decides nothing.
        mix = (weights - target.is_exclusive * weights.mean(dim=0))[:, : network.image_width]
        mix = mix.split([branch.width for branch in branches], dim=1)[self.mapped or 0]
        self.register_buffer("mix", (mix / mix.abs().max().clamp(min=1e-12))[:, :, None, None])

    @property
    def outputs(self) -> list[str]:
        present = {
            HEAT_MAP: self.mapped is not None,
            LESION: self.network.lesion_heads,
            REJECT_REASONS: self.checks,
            PLAUSIBLE: self.checks and len(self.checks.least_odds),
        }
        first, *rest = self.decision.names
        return [first, *(name for name, is_there in present.items() if is_there), *rest]

    def forward(self, pixels: Tensor, *covariates: Tensor) -> tuple[Tensor, ...]:
        images = self._scaled(pixels)
        pairs = zip(self._readers, self.network.branches, strict=True)
        read = [reader(branch, images) for reader, branch in pairs]
        encoded = [
            encoded_covariates(given, self.network.inputs.covariates) for given in covariates
        ]
        features = self.network.joined([own.features for own in read], encoded)
        logits = self.network.head(features)
        first, *rest = self.decision(logits)
        outputs = [first]
        if self.mapped is not None and (shares := read[self.mapped].shares) is not None:
            outputs.append(nn.functional.conv2d(shares, self.mix).relu())
        if self.network.lesion_heads:
            # An app leaves out the weak regions itself.
            patches = [own.patches for own in read if own.patches is not None]
            outputs.append(self.network.maps(patches)[:, 0])
        if self.checks:
            parts = [own.features if own.mean_patches is None else own.mean_patches for own in read]
            outputs += self.checks(measure(pixels), Outputs(features, logits, torch.cat(parts, 1)))
        return (*outputs, *rest)
