"""Each model's calibration and operating point, at simulated or real sites.

They come from left-out scores: those of validation images and, where a head is solved for, those
that each training group gets from the head without it. No test image has a part in them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pandas as pd

from fedlens.errors import DataError
from fedlens.experiments.private_scores import Release, made_up_scores
from fedlens.experiments.rules import FEWEST_IMAGES, NO_OPERATING_POINT, RULES, are_enough
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.held_out import LEFT_OUT, HeldOutScores, Model, ScoringSpec, ScoringSpecs
from fedlens.metrics.intervals import Estimate
from fedlens.models.adjustment import Adjustment, Adjustments
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params
from fedlens.params.evaluate import Calibration
from fedlens.targets.target import Target

NO_BATCH_NORM = "The model has no BatchNorm, so there is nothing to warm up."
_SHARED = "The shared model"

Scores = Mapping[str, Estimate]


class WarmUp(Protocol):
    """Re-estimates the BatchNorm statistics of a site's model, or under None the shared one's."""

    def why_not(self, owner: str | None) -> str | None: ...

    def __call__(self, owner: str | None, split: str) -> tuple[Model, Arrays]:
        """Return the name under which the scores now have this model, and any statistics."""


@dataclass
class Fit:
    """The calibration of each of a run's models. It is fitted when it is made."""

    scores: HeldOutScores
    """As trained."""
    params: Params
    personal: Sequence[str]
    """The sites with a model of their own."""
    shared: bool
    """Whether a model that serves any site has been scored."""
    warm_up: WarmUp | None = None
    release: Release | None = None
    """Under DP, all that the calibration may learn of the scores."""
    own: Mapping[str, ScoringSpec] | None = None
    """The sites' own calibrations, where those are no part of the release."""
    made_up: RowScores | None = None
    """The rows that stand in for the scores of a release."""
    views: dict[str | None, ScoringSpec] = field(default_factory=dict)
    """By owner."""
    warmed: dict[str | None, ScoringSpec] = field(default_factory=dict)
    """Each warm-up that was tried, kept or not."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._statistics: dict[str | None, Arrays] = {}
        self._sources: dict[str | None, str] = {}
        target = self.scores.target
        self._rules = RULES[target.kind](
            self.params, self.wanted.temperature, self.release, self.notes
        )
        model: Model = "shared" if self.personal and self.shared else "trained"
        if self.own is None and self.release and self.params.borrows_privately:
            exact = Fit(self.scores, self.params, self.personal, shared=False)
            self.own, self.notes[:] = as_views(exact.views).own, exact.notes
        by_site = self.own is None and (bool(self.personal) or self.wanted.scope == "site")
        if self.release and target.kind == "classes":
            self._use_noisy_scores(self.release, model, by_site)
        if self.shared:
            self.views[None] = self._fit(None, model)
        if by_site:
            self._fit_sites()
        for name in target.questions:
            self._fit_question(name)
        self.views.update((self.own or {}).items())
        self.notes = list(dict.fromkeys(self.notes))

    @property
    def wanted(self) -> Calibration:
        return self.params.evaluate.calibration

    @property
    def adjustments(self) -> Adjustments:
        return {
            owner: Adjustment.of(view, self._statistics[owner] if view.is_warmed else {})
            for owner, view in self.views.items()
        }

    @property
    def source(self) -> str:
        """What it was fitted on, in words."""
        common = self._sources.get(None, "0 validation images")
        if self.views.keys() <= {None}:
            return common
        origin = "each site's own left-out scores"
        return f"{origin}, and {common} for any other site" if self.shared else origin

    @property
    def warnings(self) -> list[str]:
        """The notes that say that a model has no operating point."""
        return [note for note in self.notes if NO_OPERATING_POINT in note]

    def facts(self) -> dict[str, Any]:
        """Return what a bundle stores beside the adjustments."""
        facts = {"settings": self.wanted.model_dump(), "source": self.source, "notes": self.notes}
        return facts | {"measured": True, "noisy": self.release is not None}

    def _use_noisy_scores(self, release: Release, shared: Model, by_site: bool) -> None:
        models = list(dict[Model, None].fromkeys(["trained" if by_site else shared, shared]))
        self.made_up, shares_are_known = made_up_scores(self.scores, release, models, by_site)
        self.scores = self.made_up
        if self.warm_up and self.wanted.warm_up != "never":
            self.notes.append("A private model gets no warm-up, since that would have no noise.")
        self.warm_up, why = None, ""
        if not shares_are_known:
            why = "the noise outweighs a class. Raise data.split.val or privacy.dp.epsilon"
        elif self.scores.column is not None and len(self.scores.classes) > 2:
            # A temperature would reorder the positive class's scores, in a way that it cannot see.
            why = "the budget goes to the threshold of the positive class"
        if self._rules.scales and why:
            self._rules.scales, whose = False, "This private" if self.own is None else "The shared"
            self.notes.append(f"{whose} model keeps its probabilities, since {why}.")

    def _fit_sites(self) -> None:
        common = None if self.personal else self.views[None]
        holders = {*self.scores.holding("val"), *self.scores.holding("test")}
        for site in self.personal or sorted(holders):
            if self._rules.stands_alone(self._scores_of(site)):
                self.views[site] = self._fit(site, "trained")
                continue
            if common is None:
                together = self.scores.among(self.personal)
                common = self._rules.decided(
                    "A site's model", together, self._rules.scaled(together, "trained", LEFT_OUT)
                )
            self.views[site], self._statistics[site] = common, self._statistics.get(None, {})
            self.notes.append(
                f"{site} has left-out scores of fewer than {FEWEST_IMAGES} images, or lacks a "
                "class that is needed, so it takes the calibration of all sites together."
            )

    def _fit_question(self, name: str) -> None:
        """Give a finding, or a cut of the grades, the rule that two classes would get."""
        asked = self.scores.about(name)
        own = None if self.own is None else dict[str, ScoringSpec]()
        fit = Fit(asked, self.params, self.personal, self.shared, release=self.release, own=own)
        for owner, view in self.views.items():
            rule = fit.views.get(owner, fit.views.get(None, ScoringSpec())).plain
            self.views[owner] = view.model_copy(update={"questions": view.questions | {name: rule}})
        self._sources = fit._sources | self._sources
        self.notes += (f"For {name}: {note}" for note in fit.notes)

    def _scores_of(self, owner: str | None) -> HeldOutScores:
        return self.scores if owner is None else self.scores.among([owner])

    def _fit(self, owner: str | None, model: Model) -> ScoringSpec:
        scores = self._scores_of(owner)
        on_set = owner is None and self.wanted.data != "val" and scores.holding("calibration")
        split = "calibration" if on_set else LEFT_OUT
        view = self._rules.scaled(scores, model, split)
        if self.warm_up and self.wanted.warm_up != "never":
            view = self._after_warm_up(self.warm_up, owner, view, split)
            scores = self._scores_of(owner)
        if images := self._rules.count(scores, split, view.model):
            self._sources[owner] = self._in_words(images, scores, view.model, bool(on_set))
        return self._rules.decided(owner or _SHARED, scores, view)

    def _in_words(self, images: int, scores: HeldOutScores, model: Model, on_set: bool) -> str:
        if self.release:
            whose = (
                "calibration" if on_set else "validation" if self.params.privacy.dp else "left-out"
            )
            return f"a noisy histogram of the {whose} patients' scores"
        if on_set:
            return f"{images:,} images of the calibration set"
        left_out = " and left-out training" if scores.holding_left_out_training(model) else ""
        return f"{images:,} validation{left_out} images"

    def _after_warm_up(
        self, warm_up: WarmUp, owner: str | None, view: ScoringSpec, split: str
    ) -> ScoringSpec:
        """Return the warmed model's view where it is to be kept, and otherwise `view`."""
        if reason := warm_up.why_not(owner):
            self.notes.append(reason)
            return view
        of_images = "val" if split == LEFT_OUT else split
        if (images := self._scores_of(owner).class_counts(of_images, view.model).sum()) < 2:
            return view
        model, self._statistics[owner] = warm_up(owner, of_images)
        scores = self._scores_of(owner)  # They have the warmed model now.
        self.warmed[owner] = warmed = self._rules.scaled(scores, model, split)
        pair = None
        if are_enough(scores.class_counts("val", view.model)):
            before, after = (scores.pooled("val", ScoringSpecs(usual=v)) for v in (view, warmed))
            pair = (before.estimates, after.estimates)
        what = f"{owner or _SHARED}, warmed up on {images:,} images"
        keeps, note = _judge_warm_up(what, pair, self.wanted.warm_up == "always")
        self.notes.append(note)
        return warmed if keeps else view


def require_calibratable(wanted: Calibration, manifest: pd.DataFrame, target: Target) -> None:
    wanted.require_positive(target.positive or target.questions)
    if wanted.data == "calibration" and not (manifest["split"] == "calibration").any():
        raise DataError(
            "evaluate.calibration.data is calibration, and this run has no such set. Train "
            "with a source whose role is calibration, or use val."
        )


def as_views(by_owner: Mapping[str | None, ScoringSpec]) -> ScoringSpecs:
    own = {site: view for site, view in by_owner.items() if site is not None}
    return ScoringSpecs(usual=by_owner.get(None, ScoringSpec()), own=own)


def _judge_warm_up(
    what: str, scores: tuple[Scores, Scores] | None, always: bool
) -> tuple[bool, str]:
    """Decide on a warm-up, with a note, from validation scores before and after it."""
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
