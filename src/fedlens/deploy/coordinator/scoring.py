"""Asking the sites about their held-out scores, and getting only sums and figures."""

import json
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from fedlens.deploy.wire import Views
from fedlens.evaluation.evidence import Roster
from fedlens.federation.channel import Channel
from fedlens.metrics.from_sums import Pooled, reference_for_sites
from fedlens.metrics.site_sums import count_shapes, resampled_shapes
from fedlens.models.checkpoint import Arrays
from fedlens.strategies.protocol import Task


@dataclass(frozen=True)
class Scorer:
    channel: Channel
    roster: Roster
    classes: tuple[str, ...]
    positive: str | None
    resamples: int
    secure: bool
    _known: dict[str, Any] = field(default_factory=dict)

    @property
    def column(self) -> int | None:
        """That of the positive class."""
        return None if self.positive is None else self.classes.index(self.positive)

    def among(self, names: Container[str]) -> "Scorer":
        sites = {name: facts for name, facts in self.roster.sites.items() if name in names}
        return replace(self, roster=self.roster.model_copy(update={"sites": sites}))

    def sites(self, split: str | None = None) -> Channel:
        """None of them may drop out: a metric is made of two sums over the same sites."""
        names = self.roster.holding(split) if split else self.roster.scoring
        return replace(self.channel.where(lambda member: member.name in names), max_missing=0)

    def task(self, name: str, split: str, views: Views, **more: Any) -> Task:
        return Task(name, config={"split": split, "views": views.model_dump_json(), **more})

    def counts(self, split: str, views: Views) -> Arrays:
        task = self.task("count_scores", split, views)
        return self._sum(split, replace(task, expects=count_shapes(len(self.classes))))

    def pooled(self, split: str, views: Views) -> Pooled:
        counts, holders = self.counts(split, views), self.roster.holding(split)
        fine = self.secure and len(holders) > 1
        least = max(self.roster.sites[name].min_count for name in holders)
        reference = reference_for_sites(counts["histogram"], least, fine)
        task = replace(
            self.task("resample_scores", split, views),
            arrays={"reference": reference},
            expects=resampled_shapes(len(self.classes), self.resamples),
        )
        return Pooled(counts, self._sum(split, task), reference, fine, self.column)

    def own(self, split: str, views: Views, against: Views | None = None) -> dict[str, Any]:
        """By site: its `size`, its `figures` with intervals, and its `gain` over another model."""
        more = {"against": against.model_dump_json()} if against else {}
        replies = self.sites(split).ask(self.task("own_figures", split, views, **more))
        return {name: json.loads(str(reply.report["figures"])) for name, reply in replies.items()}

    def _sum(self, split: str, task: Task) -> Arrays:
        key = json.dumps([task.name, task.config, self.roster.holding(split)])
        if key not in self._known:
            self._known[key] = self.sites(split).sum(task).arrays
        return self._known[key]
