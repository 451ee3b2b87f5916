"""Held-out scores that stay at the sites, which send only sums and their own metrics."""

import json
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedlens.deploy.site.reporting import (
    LineSums,
    NoisyScores,
    OwnMetrics,
    ResampledScores,
    ScalingLoss,
    ScoreHistograms,
)
from fedlens.experiments.evidence import Roster
from fedlens.federation.channel import Channel
from fedlens.federation.sites import Total
from fedlens.federation.statistic import Statistic
from fedlens.metrics.decisions import ScoreCounts
from fedlens.metrics.findings import PooledFindings
from fedlens.metrics.from_sums import (
    PooledSums,
    reference_for_sites,
    term_estimates,
)
from fedlens.metrics.held_out import (
    LEFT_OUT,
    HeldOutScores,
    Model,
    ScoringSpec,
    ScoringSpecs,
    SiteMetrics,
)
from fedlens.metrics.masks import PooledMasks
from fedlens.metrics.numbers import Line, PooledNumbers
from fedlens.metrics.scores import PooledScores
from fedlens.metrics.tables import ONE_INPUT
from fedlens.metrics.validation_counts import bin_probabilities
from fedlens.models.checkpoint import Arrays
from fedlens.params.evaluate import Evaluate
from fedlens.targets.masks import Masks
from fedlens.targets.questions import YES_OR_NO
from fedlens.targets.target import Target

_MANY_TIES = 0.05
_TRAINED_ALONE = ("alone", *ONE_INPUT.values())


@dataclass(frozen=True)
class SiteScores(HeldOutScores):
    channel: Channel
    roster: Roster
    target: Target
    settings: Evaluate
    trained_alone: tuple[str, ...] = ()
    served: ScoringSpecs | None = None
    """How each site's model is calibrated. The trained model is then read as it is served."""
    question: str | None = None
    """If given, these are the scores of that one finding or cut."""
    _known: dict[str, Any] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        pooled = self.pooled(self.splits[0], self.by_unit)
        if not isinstance(pooled, PooledSums) or (share := pooled.tied_share) < _MANY_TIES:
            return []
        return [
            f"The model's scores lie so close that the sites' histograms tie {share:.0%} of the "
            "pairs, which draws the pooled AUC towards 0.5. Each site's own AUC is exact."
        ]

    def sites(self, split: str | None = None, model: Model = "trained") -> Channel:
        """Return those that hold a split. None may drop out, as a metric takes two sums."""
        return self._channel_of(self.holding(split, model) if split else self.roster.scoring)

    def holding(self, split: str, model: Model = "trained") -> list[str]:
        if split == LEFT_OUT:
            holders = {*self.holding("val", model), *self.holding_left_out_training(model)}
            return [name for name in self.roster.sites if name in holders]
        return self.roster.holding(split, self.trained_alone if model in _TRAINED_ALONE else None)

    def holding_left_out_training(self, model: Model) -> list[str]:
        return [name for name, facts in self.roster.sites.items() if model in facts.left_out]

    def among(self, sites: Container[str]) -> Self:
        chosen = {name: facts for name, facts in self.roster.sites.items() if name in sites}
        return replace(self, roster=self.roster.model_copy(update={"sites": chosen}))

    def about(self, question: str) -> Self:
        settings = self.target.settings_of_a_question(self.settings)
        served = self.served and self.served.about(question)
        return replace(self, target=YES_OR_NO, settings=settings, served=served, question=question)

    def has_ids(self, split: str) -> bool:
        return all(self.roster.sites[name].has_ids for name in self.holding(split))

    def class_counts(self, split: str, model: Model = "trained") -> np.ndarray:
        if not self.holding(split, model):
            return np.zeros(len(self.classes), int)
        confusion = self._counted(split, ScoringSpecs(usual=ScoringSpec(model=model))).arrays[
            "confusion"
        ]
        return np.rint(confusion.sum(1)).astype(int)

    def pooled(self, split: str, views: ScoringSpecs) -> PooledScores:
        if self.target.is_exclusive:
            return self._of_classes(split, views)
        size, terms = (
            (self.roster.images(split), self.roster.groups(split)),
            self.target.term_metrics(self.settings),
        )
        if not self.target.questions:
            request = ResampledScores(split=split, views=self._served(views))
            sums = self._sum(self.sites(split), request).arrays
            figures = term_estimates(terms, sums, size[1])
            if not isinstance(self.target, Masks):
                return PooledNumbers(figures, size)
            totals = {key: float(values[0]) for key, values in sums.items()}
            return PooledMasks(
                figures, size, target=self.target, settings=self.settings, totals=totals
            )
        asked = {name: self.about(name) for name in self.target.questions}
        parts = {
            name: scores.pooled(split, views.about(name))
            for name, scores in asked.items()
            if scores._counted(split, views.about(name)).arrays["confusion"].sum() > 0.5
        }
        own = tuple(metric.name for metric in terms)
        return PooledFindings(self.target, parts, size, self.settings.resamples, own)

    def _of_classes(self, split: str, views: ScoringSpecs) -> PooledSums:
        total, holders = self._counted(split, views), self.holding(split)
        counts, unbinned = total.arrays, all(one["unbinned"] for one in total.reports.values())
        least = max(self.roster.sites[name].min_count for name in holders)
        reference = reference_for_sites(counts["histogram"], least, unbinned)
        request = ResampledScores(split=split, views=self._served(views), reference=reference)
        sums = self._sum(self.sites(split), request).arrays
        about = (self.target, self.roster.groups(split), len(holders), self.settings)
        return PooledSums(counts, sums, reference, unbinned, *about)

    def own(
        self, split: str, views: ScoringSpecs, against: ScoringSpecs | None = None
    ) -> dict[str, SiteMetrics]:
        request = OwnMetrics(split=split, views=self._served(views), against=against)
        replies = self._once(request, sites := self.sites(split), sites.ask)
        return {
            name: SiteMetrics(**json.loads(str(reply.report["metrics"])))
            for name, reply in replies.items()
        }

    def own_values(self, split: str, views: ScoringSpecs) -> dict[str, dict[str, float]]:
        return {
            site: {
                key: value
                for key, value in metrics.metrics.items()
                if f"{key}_low" in metrics.metrics
            }
            for site, metrics in self.own(split, views).items()
        }

    def loss_derivatives(self, split: str, model: Model, at: Arrays) -> Arrays:
        views = self._served(ScoringSpecs(usual=ScoringSpec(model=model)))
        request = ScalingLoss(split=split, views=views, at={k: a.tolist() for k, a in at.items()})
        return self._sum(self.sites(split, model), request).arrays

    def score_counts(self, split: str, views: ScoringSpecs) -> ScoreCounts:
        counts = self._counted(split, views).arrays
        others, positives = counts["histogram"][self.column]
        cases = float(counts["groups"][self.column])
        groups = (round(counts["groups"].sum() - cases), round(cases))
        return ScoreCounts(bin_probabilities(), others, positives, groups)

    def line(self, split: str, view: ScoringSpec) -> Line:
        request = LineSums(split=split, views=ScoringSpecs(usual=view))
        return Line.of(self._sum(self.sites(split, view.model), request).arrays["sums"])

    def noisy_scores(self, sites: Sequence[str], split: str, model: Model) -> Arrays:
        request = NoisyScores(
            split=split, views=self._served(ScoringSpecs(usual=ScoringSpec(model=model)))
        )
        return self._sum(self._channel_of(sites), request).arrays

    def _counted(self, split: str, views: ScoringSpecs) -> Total:
        holders = [
            name for name in self.roster.sites if name in self.holding(split, views.of(name).model)
        ]
        request = ScoreHistograms(split=split, views=self._served(views))
        return self._sum(self._channel_of(holders), request)

    def _channel_of(self, names: Container[str]) -> Channel:
        return replace(self.channel.where(lambda member: member.name in names), max_missing=0)

    def _sum(self, sites: Channel, request: Statistic) -> Total:
        return self._once(request, sites, sites.sum)

    def _once(self, request: Statistic, sites: Channel, send: Callable[[Statistic], Any]) -> Any:
        request = request.model_copy(update={"question": self.question})
        key = json.dumps([request.name, request.task().config, [one.name for one in sites.members]])
        if key not in self._known:
            self._known[key] = send(request)
        return self._known[key]

    def _served(self, views: ScoringSpecs) -> ScoringSpecs:
        if self.served and views.usual.model == "trained":
            return self.served.changed(unit=views.usual.unit)
        return views
