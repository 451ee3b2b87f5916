"""The `data` section: where the images are, and how they are split, shared out and shown."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedlens.params.base import AbsolutePath, Name, Section


class Phantom(Section):
    scanner: Literal["sharp", "soft", "noisy"] = "sharp"
    """The imaging characteristics of the site."""
    patients: int = Field(100, ge=1, le=100_000)
    """Patients to generate, with one to three images each."""
    prevalence: float = Field(0.5, ge=0, le=1)
    """Share of patients whose lesion is malignant."""
    seed: int = 0
    """Seed of the generator."""


class Source(Section):
    path: AbsolutePath | None = None
    """Folder of images, relative to the working directory."""
    synthetic: Phantom | None = None
    """Generate the site's images instead of reading a folder."""
    layout: Name | None = None
    """How the folder is laid out; detected if left out."""
    relabel: dict[Name, Name | None] = {}
    """Merges or renames this site's classes, before `data.relabel`."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.synthetic is None):
            raise ValueError("give either 'path' (a folder of images) or 'synthetic'")
        return self


class Image(Section):
    size: int = Field(224, ge=16, le=2048)
    """Side of the square that the model sees, in pixels."""
    fit: Literal["resize", "pad", "crop"] = "resize"
    """Stretch to the square, pad the short side with black, or crop the long side."""


class Split(Section):
    val: float = Field(0.1, ge=0, lt=1)
    """Share of each site's images for validation."""
    test: float = Field(0.1, ge=0, lt=1)
    """Share of each site's images for the test."""
    seed: int = 0
    """Seed of the split and the partition; `seed` has no effect on either."""

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("val and test leave no training data; make their sum less than 1")
        return self


class Partition(Section):
    kind: Literal["site", "stratified", "dirichlet"] | None = None
    """How groups become clients; `site` with several sites and `stratified` with one."""
    clients: int = Field(2, ge=1)
    """Number of clients, for `stratified` and `dirichlet`."""
    alpha: float = Field(0.5, gt=0)
    """Dirichlet concentration: the smaller, the stronger the label skew."""
    min_groups: int = Field(2, ge=1)
    """Training groups that each Dirichlet client is sure to get."""

    def kind_for(self, sites: int) -> str:
        return self.kind or ("site" if sites > 1 else "stratified")


class Augment(Section):
    recipe: Literal["none", "flip", "dihedral"] = "flip"
    """Nothing, horizontal flips, or all eight flips and quarter turns."""


class Data(Section):
    sites: Annotated[dict[Name, Source], Field(min_length=1)]
    """Site name to source."""
    relabel: dict[Name, Name | None] = {}
    """Merges or renames classes at every site; null drops a class."""
    classes: tuple[Name, ...] | None = None
    """Fixes the order of the classes; alphabetical if left out."""
    positive: Name | None = None
    """The class that sensitivity and specificity refer to; inferred for two classes."""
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
    def _classes_agree(self) -> Self:
        if self.classes is not None:
            if len(set(self.classes)) < max(2, len(self.classes)):
                raise ValueError("classes must name at least two classes, each once")
            if self.positive not in (None, *self.classes):
                raise ValueError(f"positive '{self.positive}' must be one of classes")
        return self
