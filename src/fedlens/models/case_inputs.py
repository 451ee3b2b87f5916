"""From the images of a case, and its covariates, to one input of the head."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedlens.data.covariates import encodings_of
from fedlens.data.encoding import encoded, encoded_width
from fedlens.data.images.augment import AugmentedImage
from fedlens.params import Params
from fedlens.params.target import Encoding
from fedlens.storage.records import Record

if TYPE_CHECKING:
    from fedlens.models.network import Network

_IMAGES_AT_ONCE = 64
# A covariate is one column among thousands, so it counts as one in this many of the others would.
_COLUMNS_PER_COVARIATE = 36

Item = TypeVar("Item")
OfImages = Callable[[Sequence[AugmentedImage]], list[Tensor]]
"""From single images to the output of each branch's frozen layers."""


class CaseInputs(Record):
    """What a head sees of a case."""

    covariates: dict[str, Encoding] = Field(default_factory=dict)
    sees_images: bool = True
    pooling: Literal["mean", "max", "best"] = "mean"

    @classmethod
    def of(cls, params: Params) -> "CaseInputs":
        return cls(
            covariates=encodings_of(params.covariates, params.data.encoding),
            sees_images=params.model.inputs != "covariates",
            pooling=params.model.pooling,
        )

    @property
    def width(self) -> int:
        return sum(map(encoded_width, self.covariates.values()))

    @staticmethod
    def emphasis(image_width: int) -> float:
        """Return what covariates are multiplied by, which lightens a ridge's penalty on them."""
        return max(image_width / _COLUMNS_PER_COVARIATE, 1) ** 0.5

    def encoded(self, cases: Sequence[Sequence[Any]]) -> np.ndarray:
        """Encode each case's cells, which are in the order of `covariates`."""
        columns = zip(self.covariates.items(), zip(*cases, strict=True), strict=True)
        return np.hstack([encoded(cells, *named) for named, cells in columns])


def each_image(cases: Sequence[AugmentedImage]) -> list[AugmentedImage]:
    return [(image, view) for case, view in cases for image in case.images]


def case_activations(
    network: "Network", cases: Sequence[AugmentedImage], of_images: OfImages
) -> list[Tensor]:
    """Return what `Network.features` takes: each branch's pooled output, and any covariates."""
    if len(images := each_image(cases)) == len(cases):
        activations = of_images(images)
    else:
        sizes = [len(case.images) for case, _ in cases]
        activations = [
            torch.stack([_pooled(own, branch.width, network.by_max) for own in stack.split(sizes)])
            for branch, stack in zip(network.branches, in_parts(images, of_images), strict=True)
        ]
    if not network.inputs.covariates:
        return activations
    covariates = network.inputs.encoded([case.covariates for case, _ in cases])
    return [*activations, torch.from_numpy(covariates).to(network.device)]


def in_parts(
    images: Sequence[Item], of_images: Callable[[Sequence[Item]], list[Tensor]]
) -> list[Tensor]:
    """Run a few images at a time, since a slide can have thousands of tiles."""
    starts = range(0, len(images), _IMAGES_AT_ONCE)
    parts = (of_images(images[start : start + _IMAGES_AT_ONCE]) for start in starts)
    return [torch.cat(of_branch) for of_branch in zip(*parts, strict=True)]


def _pooled(images: Tensor, width: int, by_max: bool) -> Tensor:
    """Pool the features. What follows them tells the kind of picture, and is always averaged."""
    mean = images.mean(dim=0)
    return torch.cat([images[:, :width].amax(dim=0), mean[width:]]) if by_max else mean


def image_shares(features: Tensor, weights: Tensor, by_max: bool) -> Tensor:
    """Return what each of a case's images adds to a score, beyond what their mean image would."""
    beyond = features - features.mean(dim=0)
    return (beyond * (beyond == beyond.amax(dim=0)) if by_max else beyond) @ weights
