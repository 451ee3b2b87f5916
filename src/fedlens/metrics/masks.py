"""Figures of predicted masks, from the same sums at simulated and real sites."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedlens.metrics.bounds import IntervalModel
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.results import Results
from fedlens.metrics.scores import PooledTerms
from fedlens.params.evaluate import Evaluate
from fedlens.targets.masks import METRICS, Masks, Overlap
from fedlens.targets.metric import DISTANCES, FAULTS, Criterion

_BINS = 10


@dataclass(frozen=True, kw_only=True)
class PooledMasks(PooledTerms):
    target: Masks
    settings: Evaluate
    totals: Mapping[str, float]
    """The plain sum of each term."""

    @property
    def class_counts(self) -> np.ndarray:
        endings = self.target.endings[-len(self.target.classes) :]
        return np.array([self._count(f"dice{end}") for end in endings])

    @property
    def class_groups(self) -> np.ndarray:
        if self.rows.empty:
            return self.class_counts.clip(max=self.cases[1])
        groups = self.target.groups_by_class(self.rows)
        return groups.reindex(self.target.classes, fill_value=0).to_numpy()

    @property
    def estimates(self) -> dict[str, Estimate]:
        endings = self.target.endings
        ours = {name + end for name in METRICS for end in endings}
        by_label = {f"dice{end}": self._finished("dice", end) for end in endings[1:]}
        rest = {name: one for name, one in self.figures.items() if name not in ours}
        return self._of("") | by_label | rest

    def of_class(self, column: int) -> dict[str, Estimate]:
        return self._of(endings[column]) if (endings := self.target.endings[1:]) else {}

    @property
    def results(self) -> Results:
        if self.rows.empty:
            return Results(cases=self.size[0])
        counts, _ = np.histogram(self.rows["dice"].dropna(), _BINS, (0, 1))
        return Results(cases=self.size[0], dice_counts=counts.tolist())

    def _of(self, end: str) -> dict[str, Estimate]:
        """Return the metrics with this ending. A unit, or empty masks, may not occur at all."""
        optional = {*DISTANCES, "empty_outlined"} - {self.settings.metric}
        names = (name for name in METRICS if name + end in self.figures)
        shown = (name for name in names if self._count(name + end) or name not in optional)
        return {name: self._finished(name, end) for name in shown}

    def _finished(self, name: str, end: str) -> Estimate:
        """Give a metric its range, and no more groups than the cases that it rests on."""
        groups, estimate = min(self.cases[1], self._count(name + end)), self.figures[name + end]
        if name in FAULTS:
            return estimate.on(IntervalModel("share", groups))
        return replace(estimate, groups=groups, limits=Criterion.built_in(name).limits)

    def _count(self, name: str) -> int:
        return round(self.totals[f"metric/{Overlap.name}/of {name}"])
