"""The `data` section: where the images are, and how they are split, shared out and shown."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from fedlens.params.base import AbsolutePath, Name, Section, added
from fedlens.params.source import Source
from fedlens.params.target import Columns, Encoding, TargetSettings


class Image(Section):
    size: int = Field(224, ge=16, le=2048)
    """Side of the square that the model sees, in pixels."""
    fit: Literal["resize", "pad", "crop", "center"] = "resize"
    """Stretch, pad the short side, crop the long side, or pad and crop without rescaling."""
    intensity: Literal["none", "minmax"] = "none"
    """`minmax` stretches each image's values to the full range."""
    frame: Annotated[int, Field(ge=0)] | Literal["middle"] | None = None
    """The one frame to take from a clip or a volume, counted from 0. If left out, they pool."""
    most_frames: int = added(16, ge=1, le=10_000)
    """A clip, a volume or a series is seen through at most this many evenly spaced frames. For
    masks, 64 by default train, and all are scored."""
    window: tuple[float, float] | Literal["per_image"] | None = added(None)
    """The stored values that become black and white, in images of more than 8 bits whose files
    state no window. If left out, a site's images must agree on it by themselves."""

    @model_validator(mode="after")
    def _window_rises(self) -> Self:
        if self.fixed_window and self.fixed_window[0] >= self.fixed_window[1]:
            raise ValueError("The window's first value must be below its second. Swap them")
        return self

    @property
    def fixed_window(self) -> tuple[float, float] | None:
        return self.window if isinstance(self.window, tuple) else None


class Split(Section):
    val: float = Field(0.1, ge=0, lt=1)
    """Share of each site's groups (patients) for validation."""
    test: float = Field(0.1, ge=0, lt=1)
    """Share of each site's groups (patients) for the test."""
    seed: int = 0
    """Seed of the split and the partition; `seed` has no effect on either."""
    folds: int | None = Field(None, ge=2, le=100)
    """Cross-validate in this many folds, by group; one fold is the test, in place of `test`."""
    fold: int = Field(0, ge=0)
    """Train only the model that tests on this fold, counted from 0."""
    pin: AbsolutePath | None = None
    """An exported manifest. Its images keep their splits, and only new groups are drawn."""
    train_images: PositiveInt | dict[Name, PositiveInt] | None = added(None)
    """Cut the training images of every site, or of the named ones, to about this many."""

    @property
    def tests_all_folds(self) -> bool:
        return bool(self.folds) and "fold" not in self.model_fields_set

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.fold >= (self.folds or 1):
            raise ValueError("fold counts from 0, and must be less than folds")
        if self.folds and self.pin:
            raise ValueError("folds redraws the split that pin would keep; leave one out")
        if self.val + (1 / self.folds if self.folds else self.test) >= 1:
            raise ValueError("val and test leave no training data; make their sum less than 1")
        return self


class Partition(Section):
    kind: Literal["site", "stratified", "dirichlet"] | None = None
    """How groups are dealt to sites; `site` with several sources and `stratified` with one."""
    clients: int = Field(2, ge=1)
    """Number of simulated sites, for `stratified` and `dirichlet`."""
    alpha: float = Field(0.5, gt=0)
    """Dirichlet concentration: the smaller, the stronger the label skew."""
    min_groups: int = Field(2, ge=1)
    """Training groups that each Dirichlet site is sure to get."""
    flipped: int = added(0, ge=0)
    """To test robustness, each training image of this many sites is given the next class."""

    def kind_for(self, sites: int) -> str:
        return self.kind or ("site" if sites > 1 else "stratified")


class Augment(Section):
    recipe: Literal["none", "flip", "dihedral", "octa", "stain"] = "flip"
    """None; flips; all eight flips and turns; the OCTA paper's mix; the eight with H&E changes."""
    views: Annotated[int, Field(ge=1, le=1000)] | Literal["fresh"] = 8
    """For `octa` and `stain`: this many fixed, cached views of an image, or one for each step."""

    @property
    def continuous(self) -> bool:
        return self.recipe in ("octa", "stain")


class Data(Section):
    sites: Annotated[dict[Name, Source], Field(min_length=1)]
    """Site name to source."""
    target: TargetSettings = added(TargetSettings())
    covariates: Columns = added(())
    """Columns of the sheet, such as age and sex, that the model sees beside the images."""
    encoding: dict[Name, Encoding] = added({})
    """How each covariate, and a number's `label`, is encoded; worked out where it is left out."""
    case: Name | None = added(None)
    """One prediction for each `image`, `patient`, `study`, `series`, or value of a column. If left
    out, for each image, clip, volume, or DICOM series of slices."""
    relabel: dict[Name, Name | None] = {}
    """Merges or renames classes, or a mask's labels, at every site; null drops one."""
    classes: tuple[Name, ...] | None = None
    """Fixes the order of the classes; alphabetical if left out. One name joins a mask's labels."""
    positive: Name | None = None
    """The class that sensitivity and specificity refer to; inferred if two names surely tell."""
    hold_out: Name | None = None
    """A site that does not train, and is an external test set instead."""
    duplicates: Literal["near", "exact"] = "near"
    """Which duplicates join one group: all that look alike and the frames of a video, or identical
    files only."""
    skip: tuple[Literal["unreadable", "unmatched"], ...] = ()
    """Leave out, rather than refuse, unreadable files or what has no row, image or label."""
    image: Image = Image()
    split: Split = Split()
    partition: Partition = Partition()
    augment: Augment = Augment()

    @field_validator("sites", mode="before")
    @classmethod
    def _null_removes_a_site(cls, sites: Any) -> Any:
        if isinstance(sites, dict):
            return {name: source for name, source in sites.items() if source is not None}
        return sites

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if all(source.role != "client" for source in self.sites.values()):
            raise ValueError("every site is held out; give at least one the role client")
        if (kind := self.target.kind) != "classes" and self.positive:
            raise ValueError(f"positive is for classes, and target.kind is {kind}; leave it out")
        if kind == "number" and (self.classes or self.relabel):
            raise ValueError("a number has no classes; leave classes and relabel out")
        if kind == "mask" and (self.covariates or self.case):
            raise ValueError("each file has its own mask; leave covariates and case out")
        if kind == "mask" and any(one.crop_margin is not None for one in self.sites.values()):
            raise ValueError("a crop around the mask would give it away; leave crop_margin out")
        if self.partition.flipped and not self.target.is_exclusive:
            raise ValueError("partition.flipped needs classes or grades; leave it out")
        if self.target.named_classes:
            object.__setattr__(self, "classes", self.target.named_classes)
        if self.classes is not None:
            if len(set(self.classes)) < max(1 + (kind != "mask"), len(self.classes)):
                raise ValueError(
                    "classes must name at least two classes, each once, unless target.kind is mask"
                )
            if self.positive not in (None, *self.classes):
                raise ValueError(f"positive '{self.positive}' must be one of classes")
        return self
