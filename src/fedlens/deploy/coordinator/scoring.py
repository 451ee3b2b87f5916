"""Held-out scores that stay at the sites, which send only sums and their own metrics."""

import json
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedlens.experiments.evidence import Roster
from fedlens.federation.channel import Channel
from fedlens.metrics.decisions import threshold_from
from fedlens.metrics.from_sums import (
    PooledSums,
    reference_for_sites,
)
from fedlens.metrics.held_out import HeldOutScores, Model, SiteMetrics, View, Views
from fedlens.metrics.scaling import TEMPERATURE_GRID, temperature_from
from fedlens.metrics.site_sums import count_shapes, resampled_shapes
from fedlens.params.evaluate import Evaluate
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
    _known: dict[str, Any] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        if (share := self.pooled(self.splits[0], self.by_unit).tied_share) < _MANY_TIES:
            return []
        return [
            f"The model's scores lie so close that the sites' histograms tie {share:.0%} of the "
            "pairs, which draws the pooled AUC towards 0.5. Each site's own AUC is exact."
        ]

    def sites(self, split: str | None = None) -> Channel:
        """None of them may drop out: a metric is made of two sums over the same sites."""
        names = self.roster.holding(split) if split else self.roster.scoring
        return replace(self.channel.where(lambda member: member.name in names), max_missing=0)

    def holding(self, split: str, model: Model = "trained") -> list[str]:
        return self.roster.holding(split, self.trained_alone if model == "alone" else None)

    def among(self, sites: Container[str]) -> Self:
        chosen = {name: facts for name, facts in self.roster.sites.items() if name in sites}
        return replace(self, roster=self.roster.model_copy(update={"sites": chosen}))

    def has_ids(self, split: str) -> bool:
        return all(self.roster.sites[name].has_ids for name in self.holding(split))

    def class_counts(self, split: str) -> np.ndarray:
        if not self.holding(split):
            return np.zeros(len(self.classes), int)
        return np.rint(self._counted(split, Views()).arrays["confusion"].sum(1)).astype(int)

    def pooled(self, split: str, views: Views) -> PooledSums:
        total, holders = self._counted(split, views), self.holding(split)
        counts, fine = total.arrays, all(report["fine"] for report in total.reports.values())
        least = max(self.roster.sites[name].min_count for name in holders)
        reference = reference_for_sites(counts["histogram"], least, fine)
        task = replace(
            _task("resample_scores", split, views),
            arrays={"reference": reference},
            expects=resampled_shapes(len(self.classes), self.settings.resamples),
        )
        sizes = (self.roster.groups(split), len(holders))
        sums = self._sum(split, task).arrays
        return PooledSums(counts, sums, reference, fine, self.classes, self.column, *sizes)

    def own(self, split: str, views: Views, against: Views | None = None) -> dict[str, SiteMetrics]:
        more = {"against": against.model_dump_json()} if against else {}
        task = _task("own_metrics", split, views, **more)
        replies = self._once(split, task, self.sites(split).ask)
        return {
            name: SiteMetrics(**json.loads(str(reply.report["metrics"])))
            for name, reply in replies.items()
        }

    def own_values(self, split: str, views: Views) -> dict[str, dict[str, float]]:
        return {
            site: {key: value for key, value in own.metrics.items() if f"{key}_low" in own.metrics}
            for site, own in self.own(split, views).items()
        }

    def temperature(self, split: str, model: Model) -> float:
        views, images = Views(usual=View(model=model)), self.roster.images(split)
        task = _task("try_temperatures", split, views, images=images)
        total = self._sum(split, replace(task, expects={"losses": TEMPERATURE_GRID.shape}))
        return temperature_from(total.arrays["losses"])

    def threshold(self, split: str, views: Views, sensitivity: float) -> float:
        histogram = self._counted(split, views).arrays["histogram"]
        return threshold_from(histogram[self.column], sensitivity)

    def _counted(self, split: str, views: Views) -> Total:
        task = _task("count_scores", split, views)
        return self._sum(split, replace(task, expects=count_shapes(len(self.classes))))

    def _sum(self, split: str, task: Task) -> Total:
        return self._once(split, task, self.sites(split).sum)

    def _once(self, split: str, task: Task, send: Callable[[Task], Any]) -> Any:
        key = json.dumps([task.name, task.config, self.holding(split)])
        if key not in self._known:
            self._known[key] = send(task)
        return self._known[key]


def _task(name: str, split: str, views: Views, **more: Any) -> Task:
    return Task(name, config={"split": split, "views": views.model_dump_json(), **more})
