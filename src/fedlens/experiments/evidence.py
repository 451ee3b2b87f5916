"""`evidence.json`: all that a deployed run knows of its sites, in place of per-image tables."""

from collections.abc import Container, Mapping
from pathlib import Path

from pydantic import Field, ValidationError

from fedlens.data.encoding import ColumnSummary
from fedlens.errors import StorageError
from fedlens.experiments.auto import SiteSummary
from fedlens.experiments.run import EVIDENCE
from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.results import Results
from fedlens.params.evaluate import Evaluate
from fedlens.storage.files import read_document, write_document, writing
from fedlens.storage.records import Frame, Record

FORMAT_VERSION = 1


class SiteFacts(Record):
    """A site's answer to `survey`."""

    name: str
    images: dict[str, int]
    """By split."""
    groups: dict[str, int]
    withheld: list[str]
    """The splits in which a class has too few groups, and is left out."""
    classes: list[str]
    unnamed_classes: int
    """Those that `data.classes` does not list; without that, all if they are many or one rare."""
    has_ids: bool
    synthetic: bool
    cropped: bool
    fingerprint: str
    min_count: int
    baseline: bool
    warm_up: bool
    later_sites: bool = False
    feature_sums: bool = False
    requires_secure_sums: bool = False
    has_cases: bool = False
    columns: dict[str, ColumnSummary] = Field(default_factory=dict)
    """Of the covariates, and of a predicted number."""
    summary: SiteSummary | None = None
    """Only where the strategy is `auto`."""
    scored: bool = True
    """Whether it has the kept model. If not, only its training images count."""
    left_out: tuple[str, ...] = ()
    """The models of which its training images have left-out scores."""


class Roster(Record):
    sites: dict[str, SiteFacts]
    frozen_digest: str
    personal: bool
    """Whether each site has layers or buffers of its own."""
    shared: bool
    """Whether the coordinator's weights are a whole model."""
    scores_shared: bool = False
    """Whether sites with their own model have scored the shared one too."""

    def holding(self, split: str, among: Container[str] | None = None) -> list[str]:
        names = (name for name, facts in self.sites.items() if facts.images.get(split))
        return [name for name in names if among is None or name in among]

    def images(self, split: str, among: Container[str] | None = None) -> int:
        return sum(self.sites[name].images[split] for name in self.holding(split, among))

    def groups(self, split: str) -> int:
        return sum(self.sites[name].groups[split] for name in self.holding(split))

    def with_left_out(self, models: Mapping[str, tuple[str, ...]]) -> "Roster":
        sites = {
            name: facts.model_copy(update={"left_out": models.get(name, ())})
            for name, facts in self.sites.items()
        }
        return self.model_copy(update={"sites": sites})

    def scored_at(self, names: Container[str]) -> "Roster":
        sites = dict(self.sites)
        for name in (name for name in sites if name not in names):
            counts = {"images": sites[name].images, "groups": sites[name].groups}
            kept = {k: {s: n for s, n in v.items() if s == "train"} for k, v in counts.items()}
            sites[name] = sites[name].model_copy(update={**kept, "scored": False})
        return self.model_copy(update={"sites": sites})

    @property
    def scoring(self) -> list[str]:
        return [name for name, facts in self.sites.items() if facts.scored]

    @property
    def has_ids(self) -> bool:
        return all(facts.has_ids for facts in self.sites.values())


class Evidence(Record):
    roster: Roster
    settings: Evaluate
    split: str
    metrics: Frame
    results: dict[str, Results]
    warnings: list[str]
    comparison: Frame | None = None
    inputs: Frame | None = None
    calibration: CalibrationSummary | None = None
    lesions: Frame | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> "Evidence":
        try:
            return cls.model_validate(read_document(folder / EVIDENCE, FORMAT_VERSION))
        except (ValidationError, KeyError) as error:
            raise StorageError(
                f"{folder / EVIDENCE} is damaged. Restore it from a copy."
            ) from error

    def write(self, folder: Path) -> Path:
        with writing(folder):
            write_document(folder / EVIDENCE, FORMAT_VERSION, self.model_dump(mode="json"))
        return folder / EVIDENCE
