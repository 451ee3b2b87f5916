"""One entry of `data.sites`: where its images and labels are, and how to read them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedlens.params.base import AbsolutePath, Name, Section, added

Download = Literal["breastmnist"]
Names = Annotated[tuple[Name, ...], Field(min_length=1)]


class Phantom(Section):
    scanner: Literal["sharp", "soft", "noisy"] = "sharp"
    """The imaging characteristics of the site."""
    patients: int = Field(100, ge=1, le=100_000)
    """Patients to generate, with one to three images each."""
    prevalence: float = Field(0.5, ge=0, le=1)
    """Share of patients whose lesion is malignant."""
    seed: int = 0
    """Seed of the generator."""
    clinical: bool = added(False)
    """Also write a sheet with each patient's grade, findings, lesion size, age and sex."""


class _AtPath(Section):
    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


class Sheet(_AtPath):
    path: AbsolutePath
    """A label sheet: CSV, TSV, XLSX or XLS. Columns that are not named below are recognised."""
    join: Name | Names | None = None
    """The column that says which images a row is about; a list, if a row names several files."""
    join_on: Literal["file", "study", "accession", "patient", "folder"] | None = None
    """What that column holds; inferred from its name, or else from what matches."""
    label: Name | Names | None = None
    """The column with the class; a list, if each class has a column of 0 and 1."""
    finding: Name | None = added(None)
    """One finding against the rest: a value among several in a cell, or a column of 0 and 1."""
    patient: Name | None = None
    """The column with the patient's id."""
    group: Name | tuple[Name, ...] | None = added(None)
    """Columns such as a lesion's or a study's id, whose images stay together; `[]` for none."""
    site: Name | None = None
    """The column with the site."""
    laterality: Name | None = None
    """The column with the side of the body."""
    split: Name | None = None
    """The column with an existing split."""
    ignore: tuple[Name, ...] = ()
    """Columns to leave out altogether."""
    not_missing: tuple[Name, ...] = added(())
    """Classes or sites that look like a missing value, such as `NA`."""
    tab: Name | None = None
    """The worksheet, where several have labels."""
    encoding: Name | None = None
    """Of a text sheet that is not UTF-8 or UTF-16, as in `cp1250`."""


class Source(_AtPath):
    path: AbsolutePath | None = None
    """A folder of images, a MedMNIST `.npz` or a manifest."""
    synthetic: Phantom | None = None
    """Generate the site's images instead of reading a folder."""
    download: Download | None = None
    """Fetch an openly licensed set into `data/` instead."""
    role: Literal["client", "test", "calibration"] = "client"
    """Trains and is split; or is held out whole, as an external test or calibration set."""
    layout: Name | None = None
    """How the folder is laid out; detected if left out."""
    levels: tuple[Literal["site", "split", "label", "patient", "skip"], ...] | None = None
    """What each level of folders under `path` names, from the top."""
    sheet: Sheet | None = None
    masks: Literal["none"] | AbsolutePath | None = added(None, union_mode="left_to_right")
    """A folder or zip of lesion masks, or a sheet of boxes or circles; found if left out."""
    patient_pattern: Name | None = None
    """A regular expression whose first group finds the patient in a file's name, or `none`."""
    missing_patient: Literal["above", "separate", "leave_out"] | None = added(None)
    """Where only some images have a patient: take the row above, count each as one, or drop it."""
    shared_ids: Literal["same", "different"] | None = added(None)
    """Whether an id at several of this source's sites is one patient; inferred if it is plain."""
    augmented: Literal["leave_out", "keep"] = added("leave_out")
    """Whether files that are named as augmented copies are samples, grouped with their original."""
    splits: Literal["keep", "redraw"] = "keep"
    """Whether a split that comes with the data is honoured."""
    relabel: dict[Name, Name | None] = {}
    """Merges or renames this site's classes, before `data.relabel`."""
    crop_margin: float | None = Field(None, ge=0, le=10)
    """Crop to the lesion masks, with this share of their extent added on each side."""
    birads_cut: int = Field(4, ge=2, le=6)
    """INbreast: the lowest BI-RADS category that counts as malignant."""
    projection: Name = "OCTA(FULL)"
    """OCTA-500: the folder of projection maps to read."""

    @property
    def names_patients(self) -> bool:
        return self.patient_pattern not in (None, "none")

    @field_validator("masks", mode="before")
    @classmethod
    def _none_in_any_case(cls, masks: Any) -> Any:
        return "none" if str(masks).lower() == "none" and masks is not None else masks

    @field_validator("patient_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression ({error}); try '^([^_]+)_'") from error
        return pattern

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.synthetic, self.download)) != 1:
            raise ValueError("give one of 'path' (a folder of images), 'synthetic' or 'download'")
        named = [level for level in self.levels or () if level != "skip"]
        if len(named) != len(set(named)):
            raise ValueError("levels names a role twice; use skip for the other level")
        if self.masks == "none" and self.crop_margin is not None:
            raise ValueError("crop_margin needs masks, and masks is none; leave one out")
        if self.missing_patient == "above" and not self.sheet:
            raise ValueError("missing_patient is above, which needs a sheet; choose another")
        if self.sheet and self.layout not in (None, "sheet"):
            raise ValueError(f"the layout {self.layout} has its own labels; drop it or the sheet")
        return self
