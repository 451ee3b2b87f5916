"""The `model` section: one backbone or two, and how much of each trains."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, get_args

from pydantic import AfterValidator, JsonValue, field_validator, model_validator

from fedlens.params.base import ClassName, Name, Section, absolute, added

Freeze = Literal["none", "early", "partial", "most", "full"]

Feature = Literal["last", "layers", "lesion", "patches"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
LAST_ONLY: tuple[Feature, ...] = ("last",)

Item = TypeVar("Item")

NOT_FILES = ("pretrained", "random")
Weights = Annotated[
    Name, AfterValidator(lambda name: name if name in NOT_FILES else str(absolute(Path(name))))
]


class BranchSettings(NamedTuple):
    key: str
    """The section that the settings are in, for messages."""
    backbone: str
    weights: str
    options: dict[str, JsonValue]

    @property
    def weights_path(self) -> Path | None:
        return None if self.weights in NOT_FILES else Path(self.weights)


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
    """The options of your own backbone."""
    second: SecondBranch | None = None
    use: Literal["both", "first", "second"] = "both"
    """Which branches of a hybrid to build, so that a study can try each alone."""
    normalize: Literal["backbone", "imagenet", "none"] = "backbone"
    """Whose pixel mean and deviation to apply; `none` leaves the pixels between 0 and 1."""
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
        first = BranchSettings("model", self.backbone, self.weights, self.options)
        if (second := self.second) is None:
            return (first,)
        weights = second.weights or ("random" if self.weights == "random" else "pretrained")
        return self.in_use(
            first, BranchSettings("model.second", second.backbone, weights, second.options)
        )

    @property
    def label(self) -> str:
        return " + ".join(branch.backbone for branch in self.branches)
