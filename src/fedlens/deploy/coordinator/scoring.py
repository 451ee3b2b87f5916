"""Held-out scores that stay at the sites, which send only sums and their own metrics."""

import json
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedlens.experiments.evidence import Roster
from fedlens.federation.channel import Channel
from fedlens.metrics.decisions import ScoreCounts
from fedlens.metrics.from_sums import (
    PooledSums,
    reference_for_sites,
)
from fedlens.metrics.held_out import LEFT_OUT, HeldOutScores, Model, SiteMetrics, View, Views
from fedlens.metrics.scaling import Arrays, derivative_shapes
from fedlens.metrics.site_sums import count_shapes, resampled_shapes
from fedlens.metrics.validation_counts import bin_probabilities
from fedlens.params.evaluate import Evaluate
from fedlens.privacy.held_out import histogram_shapes
from fedlens.strategies.protocol import Task, Total

_MANY_TIES = 0.05


@dataclass(frozen=True)
class SiteScores(HeldOutScores):
    channel: Channel
    roster: Roster
    classes: tuple[str, ...]
    positive: str | None
    settings: Evaluate
    trained_alone: tuple[str, ...] = ()
    served: Views | None = None
    """How each site's model is calibrated. The trained model is then read as it is served."""
    _known: dict[str, Any] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        if (share := self.pooled(self.splits[0], self.by_unit).tied_share) < _MANY_TIES:
            return []
        return [
            f"The model's scores lie so close that the sites' histograms tie {share:.0%} of the "
            "pairs, which draws the pooled AUC towards 0.5. Each site's own AUC is exact."
        ]

    def sites(self, split: str | None = None, model: Model = "trained") -> Channel:
        """None of them may drop out: a metric is made of two sums over the same sites."""
        return self._channel_of(self.holding(split, model) if split else self.roster.scoring)

    def holding(self, split: str, model: Model = "trained") -> list[str]:
        if split == LEFT_OUT:
            holders = {*self.holding("val", model), *self.holding_left_out_training(model)}
            return [name for name in self.roster.sites if name in holders]
        return self.roster.holding(split, self.trained_alone if model == "alone" else None)

    def holding_left_out_training(self, model: Model) -> list[str]:
        return [name for name, facts in self.roster.sites.items() if model in facts.left_out]

    def among(self, sites: Container[str]) -> Self:
        chosen = {name: facts for name, facts in self.roster.sites.items() if name in sites}
        return replace(self, roster=self.roster.model_copy(update={"sites": chosen}))

    def has_ids(self, split: str) -> bool:
        return all(self.roster.sites[name].has_ids for name in self.holding(split))

    def class_counts(self, split: str, model: Model = "trained") -> np.ndarray:
        if not self.holding(split, model):
            return np.zeros(len(self.classes), int)
        confusion = self._counted(split, Views(usual=View(model=model))).arrays["confusion"]
        return np.rint(confusion.sum(1)).astype(int)

    def pooled(self, split: str, views: Views) -> PooledSums:
        total, holders = self._counted(split, views), self.holding(split)
        counts, fine = total.arrays, all(report["fine"] for report in total.reports.values())
        least = max(self.roster.sites[name].min_count for name in holders)
        reference = reference_for_sites(counts["histogram"], least, fine)
        task = replace(
            self._task("resample_scores", split, views),
            arrays={"reference": reference},
            expects=resampled_shapes(len(self.classes), self.settings.resamples),
        )
        sizes = (self.roster.groups(split), len(holders))
        sums = self._sum(self.sites(split), task).arrays
        return PooledSums(counts, sums, reference, fine, self.classes, self.column, *sizes)

    def own(self, split: str, views: Views, against: Views | None = None) -> dict[str, SiteMetrics]:
        more = {"against": against.model_dump_json()} if against else {}
        task = self._task("own_metrics", split, views, **more)
        replies = self._once(task, sites := self.sites(split), sites.ask)
        return {
            name: SiteMetrics(**json.loads(str(reply.report["metrics"])))
            for name, reply in replies.items()
        }

    def own_values(self, split: str, views: Views) -> dict[str, dict[str, float]]:
        return {
            site: {key: value for key, value in own.metrics.items() if f"{key}_low" in own.metrics}
            for site, own in self.own(split, views).items()
        }

    def loss_derivatives(self, split: str, model: Model, at: Arrays) -> Arrays:
        values = json.dumps({key: array.tolist() for key, array in at.items()})
        task = self._task("try_scaling", split, Views(usual=View(model=model)), at=values)
        task = replace(task, expects=derivative_shapes(len(self.classes)), fine=True)
        return self._sum(self.sites(split, model), task).arrays

    def score_counts(self, split: str, views: Views) -> ScoreCounts:
        counts = self._counted(split, views).arrays
        others, own = counts["histogram"][self.column]
        cases = float(counts["groups"][self.column])
        groups = (round(counts["groups"].sum() - cases), round(cases))
        return ScoreCounts(bin_probabilities(), others, own, groups)

    def noisy_scores(self, sites: Sequence[str], split: str, model: Model) -> Arrays:
        task = self._task("noisy_scores", split, Views(usual=View(model=model)))
        task = replace(task, expects=histogram_shapes("scores", len(self.classes)))
        return self._sum(self._channel_of(sites), task).arrays

    def _counted(self, split: str, views: Views) -> Total:
        holders = [
            name for name in self.roster.sites if name in self.holding(split, views.of(name).model)
        ]
        task = replace(
            self._task("count_scores", split, views), expects=count_shapes(len(self.classes))
        )
        return self._sum(self._channel_of(holders), task)

    def _channel_of(self, names: Container[str]) -> Channel:
        return replace(self.channel.where(lambda member: member.name in names), max_missing=0)

    def _sum(self, sites: Channel, task: Task) -> Total:
        return self._once(task, sites, sites.sum)

    def _once(self, task: Task, sites: Channel, send: Callable[[Task], Any]) -> Any:
        key = json.dumps([task.name, task.config, [member.name for member in sites.members]])
        if key not in self._known:
            self._known[key] = send(task)
        return self._known[key]

    def _task(self, name: str, split: str, views: Views, **more: Any) -> Task:
        if self.served and views.usual.model == "trained":
            views = self.served.changed(unit=views.usual.unit)
        return Task(name, config={"split": split, "views": views.model_dump_json(), **more})
