"""A warm-up, a temperature and a threshold, at simulated or real sites. No test image chooses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedlens.errors import DataError
from fedlens.metrics.calibration import TEMPERATURES
from fedlens.metrics.held_out import HeldOutScores, Model, View, Views
from fedlens.metrics.intervals import Estimate
from fedlens.models.adjustment import Adjustment, batch_norms
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.params.evaluate import Calibration

FEWEST_IMAGES = 10
_SHARED = "The shared model"

Scores = Mapping[str, Estimate]


class Models(ABC):
    """A run's models, as calibration needs them. An owner is a site, or None for the shared one."""

    bundle: Bundle
    scores: HeldOutScores
    """As trained."""
    personal: Sequence[str]
    """The sites with a model of their own."""
    shared: bool
    """Whether a model that serves any site can be scored."""
    may_withhold: bool
    """Whether a site's minimum count can hide a class, which nobody could know before the run."""

    @abstractmethod
    def scores_of(self, owner: str | None, with_set: bool) -> HeldOutScores:
        """By the owner's model: its images and, if asked for and in reach, the calibration set."""

    @abstractmethod
    def warm_up(self, owner: str | None, split: str) -> tuple[Model, Arrays]:
        """The name under which `scores_of` now has the warmed model, and any statistics at hand."""

    @abstractmethod
    def why_no_warm_up(self) -> str | None: ...


@dataclass
class Fit:
    """It fits when it is made."""

    models: Models
    wanted: Calibration
    views: dict[str | None, View] = field(default_factory=dict)
    """By owner."""
    warmed: dict[str | None, View] = field(default_factory=dict)
    """Each warm-up that was tried, kept or not."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        models, by_site = self.models, self.wanted.scope == "site"
        self._statistics: dict[str | None, Arrays] = {}
        self._fitted_on: dict[str | None, str] = {}
        self._warms_up = self.wanted.warm_up != "never" and self._can_warm_up()
        owners: list[str | None] = [*[None] * models.shared, *models.personal]
        if by_site and not models.personal:
            sites = {*models.scores.holding("val"), *models.scores.holding("test")}
            owners += [site for site in sorted(sites) if self._stands_alone(site)]
        for owner in owners:
            self._fit(owner, self.wanted.data != "val" and not (by_site and owner))
        if models.bundle.privacy:
            self.notes.append("The images that calibrate are outside the privacy guarantee.")

    @property
    def adjustments(self) -> dict[str | None, Adjustment]:
        return {
            owner: Adjustment(
                view.temperature,
                view.threshold,
                self._statistics[owner] if view.model != "trained" else {},
            )
            for owner, view in self.views.items()
        }

    @property
    def source(self) -> str:
        """What it was fitted on, in words."""
        on_set = [owner for owner, split in self._fitted_on.items() if split == "calibration"]
        common = f"{_images(self.models.scores, 'val'):,} validation images"
        if on_set:
            images = _images(self.models.scores_of(on_set[0], True), "calibration")
            common = f"{images:,} images of the calibration set"
        if not (self.wanted.scope == "site" or (self.models.personal and not on_set)):
            return common
        own = "each site's own validation images"
        return f"{own}, and {common} for any other site" if self.models.shared else own

    def _can_warm_up(self) -> bool:
        reason = self.models.why_no_warm_up()
        if not batch_norms(self.models.bundle.architecture()):
            reason = "The model has no BatchNorm, so there is nothing to warm up."
        self.notes.extend(filter(None, [reason]))
        return reason is None

    def _stands_alone(self, site: str) -> bool:
        own = self.models.scores.among([site])
        enough = _enough(own, "val") and bool(own.positives("val") or not self.wanted.sensitivity)
        if not enough:
            self.notes.append(
                f"{site} has fewer than {FEWEST_IMAGES} validation images, or lacks a class that "
                "is needed, and takes the global calibration."
            )
        return enough

    def _fit(self, owner: str | None, with_set: bool) -> None:
        who, scores = owner or _SHARED, self.models.scores_of(owner, with_set)
        split = "calibration" if with_set and scores.holding("calibration") else "val"
        self._fitted_on[owner] = split
        view = self._with_temperature(scores, split, "trained")
        if self._warms_up and (images := _images(scores, split)) > 1:
            model, self._statistics[owner] = self.models.warm_up(owner, split)
            self.warmed[owner] = warmed = self._with_temperature(scores, split, model)
            pair = None
            if _enough(scores, "val"):
                before, after = (scores.pooled("val", Views(usual=v)) for v in (view, warmed))
                pair = (before.estimates, after.estimates)
            what = f"{who}, warmed up on {images:,} images"
            keeps, note = _judge_warm_up(what, pair, self.wanted.warm_up == "always")
            self.notes.append(note)
            view = warmed if keeps else view
        if self.wanted.temperature and not _enough(scores, split):
            self.notes.append(
                f"{who} has fewer than {FEWEST_IMAGES} images to calibrate on, or one class only, "
                "and keeps temperature 1. Raise data.split.val, or add a calibration set."
            )
        elif not TEMPERATURES[0] * 1.01 < view.temperature < TEMPERATURES[1] / 1.01:
            self.notes.append(f"{who} has a temperature at the end of its range; distrust it.")
        threshold = self._threshold(owner, scores, "val" if scores.holding("val") else split, view)
        self.views[owner] = view.model_copy(update={"threshold": threshold})

    def _with_temperature(self, scores: HeldOutScores, split: str, model: Model) -> View:
        if not (self.wanted.temperature and _enough(scores, split)):
            return View(model=model)
        return View(model=model, temperature=scores.temperature(split, model))

    def _threshold(
        self, owner: str | None, scores: HeldOutScores, split: str, view: View
    ) -> float | None:
        if not (target := self.wanted.sensitivity):
            return None
        who, positives = owner or _SHARED, scores.positives(split)
        if not positives and (owner or self.models.may_withhold):
            self.notes.append(f"{who} has no positive validation image, and so no threshold.")
            return None
        if not positives:
            raise DataError(
                f"{who} has no validation image of '{scores.positive}' to choose a threshold on. "
                "Raise data.split.val and train again, or leave evaluate.calibration.sensitivity "
                "out."
            )
        if (1 - target) * positives < 1 - 1e-9:
            self.notes.append(
                f"{who} has {positives} positive validation image(s), so the threshold hangs on "
                "the least suspicious one. Expect another sensitivity on new patients."
            )
        return scores.threshold(split, Views(usual=view), target)


def as_views(by_owner: Mapping[str | None, View]) -> Views:
    own = {site: view for site, view in by_owner.items() if site is not None}
    return Views(usual=by_owner.get(None, View()), own=own)


def _images(scores: HeldOutScores, split: str) -> int:
    return int(scores.class_counts(split).sum())


def _enough(scores: HeldOutScores, split: str) -> bool:
    counts = scores.class_counts(split)
    return bool(counts.sum() >= FEWEST_IMAGES and (counts > 0).sum() > 1)


def _judge_warm_up(
    what: str, scores: tuple[Scores, Scores] | None, always: bool
) -> tuple[bool, str]:
    """The choice and a note, from validation scores before and after, if there are enough."""
    if scores is None:
        ending = "kept unchecked" if always else "not kept"
        return always, f"{what}: there are too few validation images to judge, so it is {ending}."
    old, new = scores
    gain = new["auc"].value - old["auc"].value
    helps = (new["loss"] - old["loss"]).interval[1] < 0 and gain >= 0
    harms = gain < 0 and new["loss"].value > old["loss"].value
    verdict = "helps" if helps else "harms it" if harms else "makes no sure difference"
    ending = "kept" if helps else "kept only because warm_up is always" if always else "not kept"
    return helps or always, (
        f"{what}: validation AUC goes from {old['auc'].value:.3f} to {new['auc'].value:.3f}, "
        f"and loss from {old['loss'].value:.3f} to {new['loss'].value:.3f}. Warm-up {verdict}, "
        f"and is {ending}."
    )
