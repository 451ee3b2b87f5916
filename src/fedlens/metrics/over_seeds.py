"""Intervals for a mean over training seeds that were all scored on one set of test patients.

The variance is split as in Obuchowski and Rockette's model, with seeds for readers: the spread
between seeds, plus what the patients add to all of them alike. Each part gets the t quantile of its
own degrees of freedom, since pooled ones cover too little with three seeds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from fedlens.metrics.intervals import Estimate


@dataclass(frozen=True)
class OverSeeds:
    estimates: Sequence[Estimate]
    """One for each seed, all on the same resamples."""
    groups: int

    def __sub__(self, other: "OverSeeds") -> "OverSeeds":
        pairs = zip(self.estimates, other.estimates, strict=True)
        return OverSeeds([ours - theirs for ours, theirs in pairs], self.groups)

    @property
    def mean(self) -> float:
        return float(np.mean([estimate.value for estimate in self.estimates]))

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """At 95% for all the comparisons together, by Bonferroni's correction."""
        reach = self._reach(1 - 0.025 / comparisons)
        return self.mean - reach, self.mean + reach

    def share_interval(self) -> tuple[float, float]:
        """For a metric from 0 to 1: on the logit scale, where its error is nearer to symmetric."""
        mean, reach = self.mean, self._reach(0.975)
        if not 0 < mean < 1:
            return mean - reach, mean + reach
        low, high = special.expit(
            special.logit(mean) + np.array([-1, 1]) * reach / (mean * (1 - mean))
        )
        return float(low), float(high)

    def _reach(self, quantile: float) -> float:
        values = np.array([estimate.value for estimate in self.estimates])
        draws = np.array([estimate.draws for estimate in self.estimates])
        draws, seeds = draws[:, ~np.isnan(draws).any(axis=0)], len(values)
        if draws.shape[1] < 2 or self.groups < 2:
            return np.nan
        covariance = np.atleast_2d(np.cov(draws))
        shared = covariance[~np.eye(seeds, dtype=bool)].mean() if seeds > 1 else covariance[0, 0]
        square = stats.t.ppf(quantile, self.groups - 1) ** 2 * max(shared, 0)
        if seeds > 1:
            square += stats.t.ppf(quantile, seeds - 1) ** 2 * values.var(ddof=1) / seeds
        return float(np.sqrt(square))


def verdict(low: float, high: float, margin: float) -> str:
    """From the interval of a cell minus its reference. A sure loss is worse, however small."""
    if low > 0:
        return "better"
    if high < 0:
        return "worse"
    return "non-inferior" if low > -margin else "inconclusive"
