"""A deployed run's calibration and limits, from what its sites send."""

import json
import uuid
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fedlens.abstention.fitting import LimitsFit, PrivateLimitsFit
from fedlens.abstention.statistics import ServedModel
from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.deploy.site.own_fits import CalibrateOwn
from fedlens.deploy.site.own_models import (
    BatchNormMoments,
    KeepCalibration,
    KeepLimits,
    TryBatchNorm,
)
from fedlens.errors import listed
from fedlens.experiments.abstention import log_notes, store_limits
from fedlens.experiments.calibration import NO_BATCH_NORM, Fit, WarmUp, as_views
from fedlens.federation.sites import Sites
from fedlens.federation.statistic import Reply
from fedlens.metrics.held_out import Model, ScoringSpec
from fedlens.models.adjustment import (
    Adjustment,
    Adjustments,
    batch_norms,
    statistics_from_moments,
    write_calibration,
)
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.models.limits import stage_name, write_limits
from fedlens.params import Params
from fedlens.storage.array_files import read_arrays
from fedlens.storage.files import writing
from fedlens.targets.rule import DecisionRule


@dataclass
class Calibrating:
    """The coordinator fits each calibration from sums, in as many exchanges as that takes."""

    params: Params
    scores: SiteScores
    """As trained."""

    @property
    def personal(self) -> list[str]:
        roster = self.scores.roster
        return roster.holding("train", roster.scoring) if roster.personal else []

    def fit(self, warm_up: WarmUp | None = None) -> Fit:
        release = SiteScores.noisy_scores if self.params.privacy.dp else None
        shared = self.scores.roster.scores_shared or not self.personal
        return Fit(self.scores, self.params, self.personal, shared, warm_up, release)

    def served(self, fit: Fit) -> SiteScores:
        """Return the scores of the calibrated models, at the sites that are still there."""
        gone = {self.scores.channel.grid.names[n] for n in self.scores.channel.grid.left_out}
        roster = self.scores.roster.scored_at(set(self.scores.roster.scoring) - gone)
        return replace(self.scores, roster=roster, served=as_views(fit.views))

    def expect_limits(self, fit: Fit) -> None:
        """Announce the last request for the limits, if it can be known."""
        return

    def store(self, bundle: Bundle, fit: Fit) -> list[Path]:
        """Store the shared calibration in the bundle, and have each site keep its own."""
        views = as_views(fit.views)
        if views.own:
            fit.notes.append("A site's own calibration is in its own copy of the model.")
        self._hand_over(KeepCalibration(views=views, facts=fit.facts()))
        adjustments: Adjustments = {None: fit.adjustments.get(None, Adjustment())}
        with writing(bundle.folder):
            return write_calibration(bundle.folder, uuid.uuid4().hex[:12], adjustments, fit.facts())

    def store_limits(self, bundle: Bundle, fit: Fit) -> Path:
        """Fit the limits for abstaining, and store them in the bundle and in the sites' copies."""
        file = self._write_limits(bundle, fit)
        self._keepers.ask(KeepLimits(model=read_arrays(file)[0]))
        return file

    def _hand_over(self, calibration: KeepCalibration) -> None:
        self._keepers.ask(calibration)

    def _write_limits(self, bundle: Bundle, fit: Fit) -> Path:
        def holding(which: ServedModel, split: str) -> Sites:
            has_own = fit.personal and not which.shared
            return self.scores.among(fit.personal if has_own else self.scores.roster.scoring).sites(
                split
            )

        return store_limits(bundle, self.params, holding, fit, self._refusal)

    @property
    def _keepers(self) -> Sites:
        """The sites that keep what the coordinator has fitted."""
        return self.scores.sites()

    @property
    def _refusal(self) -> str | None:
        scores = self.scores.among(self.scores.roster.scoring)
        asked = dict.fromkeys([*scores.holding("train"), *scores.holding("val")])
        unwilling = [name for name in asked if not scores.roster.sites[name].feature_sums]
        return (
            f"The policy of {listed(unwilling)} rules out sums of features." if unwilling else None
        )


class SelfCalibrating(Calibrating):
    """Each site calibrates its own model, and one sum calibrates the shared one."""

    def expect(self) -> None:
        """Announce all that can travel with the request for the sites' own heads."""
        self._own_sites.expect(CalibrateOwn())
        self.scores.expect_calibration("shared")
        self._limits(None).expect_images()

    def fit(self, warm_up: WarmUp | None = None) -> Fit:
        own = dict.fromkeys(self._replies, ScoringSpec(model="calibrated"))
        release = SiteScores.noisy_scores
        return Fit(self.scores, self.params, self.personal, True, warm_up, release, own)

    def served(self, fit: Fit) -> SiteScores:
        scores = super().served(fit)
        tested = {
            name: {"cross_validated": bool(reply.report["cross_validated"])}
            for name, reply in self._replies.items()
            if scores.roster.sites[name].scored
        }
        return replace(
            scores, roster=scores.roster.with_facts(tested), in_folds=bool(scores.roster.folds)
        )

    def expect_limits(self, fit: Fit) -> None:
        self._limits(fit).expect_scores()

    def _hand_over(self, calibration: KeepCalibration) -> None:
        self._keepers.expect(calibration)  # It travels with the limits.

    def _write_limits(self, bundle: Bundle, fit: Fit) -> Path:
        limits = self._limits(fit)
        fitted, facts = {stage_name(warmed=False): limits.limits}, limits.facts(with_answers=False)
        log_notes(self.params, facts["notes"])
        own = (json.loads(str(reply.report["answers"])) for reply in self._replies.values())
        answers = [entry for entries in own for entry in entries]
        return write_limits(bundle.folder, fitted, facts | {"answers": answers, "shared": facts})

    def _limits(self, fit: Fit | None) -> LimitsFit:
        which = ServedModel(shared=fit.views[None].plain if fit else DecisionRule())
        holding = self.scores.among(self.scores.roster.scoring).sites
        parts = (holding, which, self.params, self.scores.classes, self._refusal)
        if self.params.privacy.dp:
            return PrivateLimitsFit(*parts, made_up=fit.made_up if fit else None)
        return LimitsFit(*parts)

    @property
    def _own_sites(self) -> Sites:
        return self.scores.among(self.personal).sites()

    @property
    def _keepers(self) -> Sites:
        return self.scores.sites().where(lambda member: member.name not in self.personal)

    @cached_property
    def _replies(self) -> dict[str, Reply]:
        return self._own_sites.ask(CalibrateOwn())


def calibrating(params: Params, scores: SiteScores) -> Calibrating:
    return (SelfCalibrating if scores.roster.self_calibrated else Calibrating)(params, scores)


class SiteWarmUp:
    def __init__(self, bundle: Bundle, scores: SiteScores) -> None:
        self._layers, self._scores = batch_norms(bundle.architecture()), scores

    def why_not(self, owner: str | None) -> str | None:
        roster = self._scores.roster
        if not self._layers:
            return NO_BATCH_NORM
        if unwilling := [name for name, facts in roster.sites.items() if not facts.warm_up]:
            return f"The policy of {listed(unwilling)} rules out a warm-up."
        if owner is None and roster.personal:
            return "Only the sites' own models are warmed up, and not the shared one."
        return None

    def __call__(self, owner: str | None, split: str) -> tuple[Model, Arrays]:
        scores = self._scores.among([owner]) if owner else self._scores
        if owner:
            scores.sites().ask(TryBatchNorm(split=split))
            return "own_warmed", {}
        task = BatchNormMoments(split=split)
        total, images = scores.sites(split).sum(task).arrays, scores.roster.images(split)
        statistics = statistics_from_moments({path: sums / images for path, sums in total.items()})
        scores.sites().ask(TryBatchNorm(model=statistics))
        return "warmed", statistics
