"""The `model` section: one backbone or two, and how much of each trains."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, JsonValue

from fedlens.params.base import ClassName, Name, Section, absolute

Freeze = Literal["none", "early", "partial", "most", "full"]

_NOT_FILES = ("pretrained", "random")
Weights = Annotated[
    Name, AfterValidator(lambda name: name if name in _NOT_FILES else str(absolute(Path(name))))
]


class BranchSettings(NamedTuple):
    key: str
    """The section that the settings are in, for messages."""
    backbone: str
    weights: str
    options: dict[str, JsonValue]

    @property
    def weights_path(self) -> Path | None:
        return None if self.weights in _NOT_FILES else Path(self.weights)


class SecondBranch(Section):
    backbone: ClassName
    """A second backbone, which makes the model a hybrid: the head sees the features of both."""
    weights: Weights | None = None
    """As `model.weights`; if left out, `random` where that is, and otherwise `pretrained`."""
    freeze: Freeze | None = None
    """Its own freezing level; if left out, it follows the first branch's."""
    options: dict[Name, JsonValue] = {}
    """As `model.options`."""


class Model(Section):
    backbone: ClassName = "resnet18.a1_in1k"
    """A timm name, a transformers checkpoint such as `facebook/dinov2-small`, or `module:Class`."""
    weights: Weights = "pretrained"
    """`pretrained` (from the Hugging Face hub), `random`, or the path of a file or folder."""
    freeze: Freeze = "full"
    """Freezes 0, 25, 50, 75 or 100% of the backbone's layers, from the input up."""
    options: dict[Name, JsonValue] = {}
    """The options of your own backbone."""
    second: SecondBranch | None = None
    normalize: Literal["backbone", "imagenet", "none"] = "backbone"
    """Whose pixel mean and deviation to apply; `none` leaves the pixels between 0 and 1."""
    standardize: bool = True
    """Standardise a fully frozen backbone's features by the federation's mean and variance."""

    @property
    def branches(self) -> list[BranchSettings]:
        branches = [BranchSettings("model", self.backbone, self.weights, self.options)]
        if second := self.second:
            weights = second.weights or ("random" if self.weights == "random" else "pretrained")
            branches += [BranchSettings("model.second", second.backbone, weights, second.options)]
        return branches

    @property
    def label(self) -> str:
        return " + ".join(branch.backbone for branch in self.branches)
