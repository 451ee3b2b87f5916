"""The `model` section: one backbone or two, and how much of each trains."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, JsonValue, field_validator, model_validator

from fedlens.params.base import LOCAL_DIR, ClassName, Name, Section, absolute, added

Freeze = Literal["none", "early", "partial", "most", "full"]

Feature = Literal["last", "layers", "lesion", "patches"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
LAST_ONLY: tuple[Feature, ...] = ("last",)

Item = TypeVar("Item")

NOT_FILES = ("pretrained", "random")
Weights = Annotated[
    Name, AfterValidator(lambda name: name if name in NOT_FILES else str(absolute(Path(name))))
]


HF_HUB = "hf-hub:"
GIVEN_FEATURES = "features"
"""The backbone where each site's `path` is a table of features."""
VECTOR_SIDE = 96
"""Of the square that such features are packed into."""


def folder_of(backbone: str) -> Path | None:
    return absolute(backbone.removeprefix(LOCAL_DIR)) if backbone.startswith(LOCAL_DIR) else None


def public_name(backbone: str) -> str:
    """Return a backbone's name without the path to its folder."""
    return LOCAL_DIR + folder.name if (folder := folder_of(backbone)) else backbone


def _one_spelling(name: str) -> str:
    name = re.sub(r"^(hf[-_]hub:|https://huggingface\.co/)", HF_HUB, name, flags=re.IGNORECASE)
    return f"{LOCAL_DIR}{folder}" if (folder := folder_of(name)) else name


BackboneName = Annotated[ClassName, AfterValidator(_one_spelling)]


def _for_each_channel(values: Any) -> Any:
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * 3 if len(values) == 1 else values


Channels = Annotated[tuple[float, float, float], BeforeValidator(_for_each_channel)]


class PixelStatistics(Section):
    mean: Channels
    """Of red, green and blue, or one number for all, on a scale from 0 to 1."""
    std: Channels
    """Their standard deviations."""

    @model_validator(mode="after")
    def _on_the_unit_scale(self) -> Self:
        if min(self.std) <= 0 or max(*self.mean, *self.std) > 1:
            raise ValueError("they are for pixels from 0 to 1, and std is above 0; divide by 255")
        return self

    def __str__(self) -> str:
        mean, std = (", ".join(f"{v:g}" for v in values) for values in (self.mean, self.std))
        return f"{{mean: [{mean}], std: [{std}]}}"


Normalize = Literal["backbone", "published", "imagenet", "none"] | PixelStatistics


class BranchSettings(NamedTuple):
    key: str
    """The section that the settings are in, for messages."""
    backbone: str
    weights: str
    options: dict[str, JsonValue]
    normalize: Normalize
    weights_prefix: str | None
    folder: Path | None
    """The one that a `local-dir:` name leads to."""

    @classmethod
    def of(
        cls, key: str, section: "Model | SecondBranch", weights: str, normalize: Normalize
    ) -> Self:
        name, prefix = section.backbone, section.weights_prefix
        return cls(
            key, public_name(name), weights, section.options, normalize, prefix, folder_of(name)
        )

    @property
    def weights_path(self) -> Path | None:
        if self.weights in NOT_FILES:
            return self.folder if self.weights == "pretrained" else None
        return Path(self.weights)


class SecondBranch(Section):
    backbone: BackboneName
    """A second backbone, which makes the model a hybrid: the head sees the features of both."""
    weights: Weights | None = None
    """As `model.weights`; if left out, `random` where that is, and otherwise `pretrained`."""
    weights_prefix: Name | None = added(None)
    """As `model.weights_prefix`."""
    normalize: Normalize | None = added(None)
    """As `model.normalize`, which it follows unless that gives numbers."""
    freeze: Freeze | None = None
    """Its own freezing level; if left out, it follows the first branch's."""
    options: dict[Name, JsonValue] = {}
    """As `model.options`."""


class Model(Section):
    backbone: BackboneName = "resnet18.a1_in1k"
    """A timm name, a model on the hub such as `microsoft/resnet-50`, `local-dir:FOLDER`,
    `module:Class`, or `features` for those that were computed elsewhere."""
    weights: Weights = "pretrained"
    """`pretrained` (from the Hugging Face hub), `random`, or the path of a file or folder."""
    weights_prefix: Name | None = added(None)
    """Which backbone of a checkpoint with several, such as `teacher.backbone`."""
    freeze: Freeze = "full"
    """Freezes 0, 25, 50, 75 or 100% of the backbone's layers, from the input up."""
    features: tuple[Feature, ...] = added(LAST_ONLY, min_length=1)
    """What the head sees: the backbone's output, its inner layers, or the lesion that it finds.
    For masks it follows the strategy: `patches` for the decoder, and `lesion` for the ridge."""
    lesion_contrast: bool = added(False)
    """Take the whole image's mean from the lesion's features, which cancels much of the scanner."""
    inputs: Literal["both", "images", "covariates"] = added("both")
    """With `data.covariates`, what the head sees. The comparison trains the other two."""
    pooling: Literal["mean", "max", "best"] = added("mean")
    """How a case's images give one set of features; `best` tries both on left-out patients."""
    most_masks: int | None = added(None, ge=1)
    """The lesion head is fitted on at most this many masks from each site; all if left out."""
    options: dict[Name, JsonValue] = {}
    """The arguments that a model's card gives timm, or the options of your own backbone."""
    second: SecondBranch | None = None
    use: Literal["both", "first", "second"] = "both"
    """Which branches of a hybrid to build, so that a study can try each alone."""
    normalize: Normalize = "backbone"
    """The pixel mean and deviation: those that come with the weights, those `published` for the
    backbone's name, ImageNet's, none, or yours."""
    standardize: bool = True
    """Standardise a fully frozen backbone's features by the federation's mean and variance."""

    @field_validator("features", mode="before")
    @classmethod
    def _one_needs_no_list(cls, features: Any) -> Any:
        return features.split(",") if isinstance(features, str) else features

    @field_validator("features")
    @classmethod
    def _in_one_order(cls, features: tuple[Feature, ...]) -> tuple[Feature, ...]:
        return tuple(name for name in FEATURES if name in features)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.use != "both" and self.second is None:
            raise ValueError("use picks a branch of a hybrid; set model.second.backbone too")
        return self

    def in_use(self, first: Item, second: Item) -> tuple[Item, ...]:
        """Return, of one thing for each branch, those of the branches that are built."""
        if self.second is None or self.use == "first":
            return (first,)
        return (second,) if self.use == "second" else (first, second)

    @property
    def branches(self) -> tuple[BranchSettings, ...]:
        first = BranchSettings.of("model", self, self.weights, self.normalize)
        if (second := self.second) is None:
            return (first,)
        weights = second.weights or ("random" if self.weights == "random" else "pretrained")
        follows = self.normalize if isinstance(self.normalize, str) else "backbone"
        normalize = second.normalize or follows
        return self.in_use(first, BranchSettings.of("model.second", second, weights, normalize))

    @property
    def label(self) -> str:
        return " + ".join(branch.backbone for branch in self.branches)
