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
    ScalingLoss,
    ScoreSums,
)
from fedlens.experiments.evidence import Roster
from fedlens.federation.channel import Channel
from fedlens.federation.sites import Total
from fedlens.federation.statistic import Statistic
from fedlens.metrics.decisions import ScoreCounts
from fedlens.metrics.findings import PooledFindings
from fedlens.metrics.from_sums import (
    PooledSums,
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
from fedlens.metrics.intervals import FOLD_WIDENING
from fedlens.metrics.masks import PooledMasks
from fedlens.metrics.numbers import Line, PooledNumbers
from fedlens.metrics.scores import PooledScores
from fedlens.metrics.site_sums import SIZE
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
    subgroup: tuple[str, str] | None = None
    """If given, they are of the patients with this value of this trait."""
    is_private: bool = False
    """Under DP, a site is asked for fewer figures."""
    in_folds: bool = False
    """Whether the test images are those of all folds, which only the sites' own models have."""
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

    @property
    def splits(self) -> list[str]:
        splits = super().splits
        return splits[:-1] if self.is_private and splits[1:] and splits[-1] == "val" else splits

    def sites(self, split: str | None = None, model: Model = "trained") -> Channel:
        """Return those that hold a split. None may drop out, or figures would not agree."""
        return self._channel_of(self.holding(split, model) if split else self.roster.scoring)

    def holding(self, split: str, model: Model = "trained") -> list[str]:
        if split == LEFT_OUT:
            left_out = {*self.holding("val", model), *self.holding_left_out_training(model)}
            return [name for name in self.roster.sites if name in left_out]
        holders = self.roster.holding(split)
        if self.in_folds and split == "test":
            holders = [name for name, facts in self.roster.sites.items() if facts.cross_validated]
        return [
            name for name in holders if model not in _TRAINED_ALONE or name in self.trained_alone
        ]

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
        """Return whether there are figures by patient too. Under DP, one set is enough."""
        return not self.is_private and all(
            self.roster.sites[n].has_ids for n in self.holding(split)
        )

    def class_counts(self, split: str, model: Model = "trained") -> np.ndarray:
        if not self.holding(split, model):
            return np.zeros(len(self.classes), int)
        confusion = self._counted(split, ScoringSpecs(usual=ScoringSpec(model=model))).arrays[
            "confusion"
        ]
        return np.rint(confusion.sum(1)).astype(int)

    def pooled(self, split: str, views: ScoringSpecs) -> PooledScores:
        sums, widening = self._counted(split, views).arrays, FOLD_WIDENING if self.in_folds else 1
        if self.target.is_exclusive:
            return PooledSums(sums, self.target, len(self.holding(split)), self.settings, widening)
        cases, groups = map(round, sums[SIZE])
        size, terms = (cases, groups), self.target.term_metrics(self.settings)
        if not self.target.questions:
            figures = term_estimates(terms, sums, widening)
            if not isinstance(self.target, Masks):
                return PooledNumbers(figures, size)
            totals = {key: float(values[0]) for key, values in sums.items() if key != SIZE}
            return PooledMasks(
                figures, size, target=self.target, settings=self.settings, totals=totals
            )
        asked = {n: self.about(n).pooled(split, views.about(n)) for n in self.target.questions}
        parts = {name: part for name, part in asked.items() if part.size[0]}
        own = tuple(metric.name for metric in terms)
        return PooledFindings(self.target, parts, size, self.settings.resamples, own)

    def groups(self, split: str) -> int:
        """Count the groups that the sites report on."""
        return round(self._counted(split, self.by_unit).arrays[SIZE][1])

    def expect_pooled(self, split: str, views: ScoringSpecs) -> None:
        """Announce all that `pooled` asks, with the findings or cuts."""
        for one in (self, *map(self.about, self.target.questions)):
            sites, request = one._counting(
                split, views.about(one.question) if one.question else views
            )
            sites.expect(request)

    def expect_own(
        self, split: str, views: ScoringSpecs, against: ScoringSpecs | None = None
    ) -> None:
        self.sites(split).expect(self._own_request(split, views, against))

    def expect_calibration(self, model: Model) -> None:
        """Announce what a model's calibration from left-out scores asks."""
        for one in (self, *map(self.about, self.target.questions)):
            sites, kind = one.sites(LEFT_OUT, model), one.target.kind
            if kind in ("ordinal", "number") and not self.is_private:
                sites.expect(one._line_request(LEFT_OUT, ScoringSpec(model=model)))
            elif kind != "multilabel":
                sites.expect(one._noisy_request(LEFT_OUT, model))

    def own(
        self, split: str, views: ScoringSpecs, against: ScoringSpecs | None = None
    ) -> dict[str, SiteMetrics]:
        sites = self.sites(split)
        replies = self._once(self._own_request(split, views, against), sites, sites.ask)
        return {
            name: SiteMetrics(**json.loads(str(reply.report["metrics"])))
            for name, reply in replies.items()
            if reply.report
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
        request = self._request(
            ScalingLoss, split, views, at={k: a.tolist() for k, a in at.items()}
        )
        return self._sum(self.sites(split, model), request).arrays

    def score_counts(self, split: str, views: ScoringSpecs) -> ScoreCounts:
        counts = self._counted(split, views).arrays
        others, positives = counts["histogram"][self.column]
        cases = float(counts["groups"][self.column])
        groups = (round(counts["groups"].sum() - cases), round(cases))
        return ScoreCounts(bin_probabilities(), others, positives, groups)

    def line(self, split: str, view: ScoringSpec) -> Line:
        total = self._sum(self.sites(split, view.model), self._line_request(split, view))
        return Line.of(total.arrays["sums"])

    def noisy_scores(self, sites: Sequence[str], split: str, model: Model) -> Arrays:
        return self._sum(self._channel_of(sites), self._noisy_request(split, model)).arrays

    def _line_request(self, split: str, view: ScoringSpec) -> Statistic:
        return self._request(LineSums, split, ScoringSpecs(usual=view))

    def _noisy_request(self, split: str, model: Model) -> Statistic:
        views = self._served(ScoringSpecs(usual=ScoringSpec(model=model)))
        return self._request(NoisyScores, split, views)

    def _own_request(
        self, split: str, views: ScoringSpecs, against: ScoringSpecs | None
    ) -> Statistic:
        return self._request(OwnMetrics, split, self._served(views), against=against)

    def _counted(self, split: str, views: ScoringSpecs) -> Total:
        return self._sum(*self._counting(split, views))

    def _counting(self, split: str, views: ScoringSpecs) -> tuple[Channel, Statistic]:
        holders = [
            name for name in self.roster.sites if name in self.holding(split, views.of(name).model)
        ]
        return self._channel_of(holders), self._request(ScoreSums, split, self._served(views))

    def _request(
        self, kind: type[Statistic], split: str, views: ScoringSpecs, **more: Any
    ) -> Statistic:
        about = {"question": self.question, "subgroup": self.subgroup}
        return kind.model_validate({"split": split, "views": views} | about | more)

    def _channel_of(self, names: Container[str]) -> Channel:
        return replace(self.channel.where(lambda member: member.name in names), max_missing=0)

    def _sum(self, sites: Channel, request: Statistic) -> Total:
        return self._once(request, sites, sites.sum)

    def _once(self, request: Statistic, sites: Channel, send: Callable[[Statistic], Any]) -> Any:
        key = json.dumps([request.name, request.task().config, [one.name for one in sites.members]])
        if key not in self._known:
            self._known[key] = send(request)
        return self._known[key]

    def _served(self, views: ScoringSpecs) -> ScoringSpecs:
        if self.served and views.usual.model == "trained":
            return self.served.changed(unit=views.usual.unit)
        return views
