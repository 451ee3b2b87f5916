"""Intervals for a mean over training seeds that were all scored on one set of test patients.

The variance is split as in Obuchowski and Rockette's model, with seeds for readers: the spread
between seeds, plus what the patients add to all of them alike. Each part gets the t quantile of its
own degrees of freedom, since pooled ones cover too little with three seeds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

from fedlens.metrics.bounds import FEWEST_GROUPS, Interval
from fedlens.metrics.intervals import Estimate, mean_over_sites

TOO_LITTLE = "too little data"


@dataclass(frozen=True)
class OverSeeds:
    estimates: Sequence[Estimate]
    """One for each seed, all on the same resamples."""
    groups: int

    def __sub__(self, other: "OverSeeds") -> "OverSeeds":
        pairs = zip(self.estimates, other.estimates, strict=True)
        return OverSeeds([ours - theirs for ours, theirs in pairs], self.groups)

    @classmethod
    def over_sites(cls, sites: Sequence["OverSeeds"]) -> "OverSeeds":
        """Give each seed the mean of the sites' own figures."""
        by_seed = zip(*(site.estimates for site in sites), strict=True)
        return cls([*map(mean_over_sites, by_seed)], sum(site.groups for site in sites))

    @property
    def mean(self) -> float:
        return float(np.mean([estimate.value for estimate in self.estimates]))

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """Return an interval at 95% for all comparisons together, by Bonferroni's correction."""
        reach = self._reach(1 - 0.025 / comparisons)
        low, high = np.clip([self.mean - reach, self.mean + reach], *self.estimates[0].limits)
        return float(low), float(high)

    def share_interval(self) -> tuple[float, float]:
        """Return the interval of a share on the logit scale, where its error is more symmetric."""
        if self.estimates[0].limits != (0, 1):
            return self.interval()
        mean, reach = self.mean, self._reach(0.975)
        ends = [mean, mean]
        if 0 < mean < 1:
            ends = special.expit(
                special.logit(mean) + np.array([-1, 1]) * reach / (mean * (1 - mean))
            )
        # It is no narrower than for the patients alone, which holds at the edges too.
        first, draws = self.estimates[0], np.mean([one.draws for one in self.estimates], axis=0)
        bounds = replace(first, value=mean, draws=draws).interval if first.basis else ends
        if first.bounds:
            bounds = np.mean([one.interval for one in self.estimates], axis=0)
        return float(np.fmin(ends[0], bounds[0])), float(np.fmax(ends[1], bounds[1]))

    @property
    def fewest_groups(self) -> float:
        return min(self.groups, *(one.groups for one in self.estimates))

    def verdict(self, comparisons: int, margin: float) -> str:
        """Return the verdict on a difference."""
        return verdict_from(self.fewest_groups, *self.interval(comparisons), margin)

    def _reach(self, quantile: float) -> float:
        values = np.array([estimate.value for estimate in self.estimates])
        draws = np.array([estimate.draws for estimate in self.estimates])
        draws, seeds = draws[:, ~np.isnan(draws).any(axis=0)], len(values)
        if draws.shape[1] < 2 or self.groups < 2:
            return np.nan
        covariance = np.atleast_2d(np.cov(draws))
        shared = covariance[~np.eye(seeds, dtype=bool)].mean() if seeds > 1 else covariance[0, 0]
        shared = max(shared, 0) * max(one.widening for one in self.estimates) ** 2
        shared = max(shared + max(one.unseen for one in self.estimates), 0)
        square = stats.t.ppf(quantile, max(self.fewest_groups - 1, 1)) ** 2 * shared
        if seeds > 1:
            square += stats.t.ppf(quantile, seeds - 1) ** 2 * values.var(ddof=1) / seeds
        return float(np.sqrt(square))


def for_all_sites(value: float, ends: Interval, groups: float, sites: int) -> Interval:
    """Widen one site's 95% interval of a difference so that it holds for all, as Bonferroni did."""
    one, every = stats.t.isf([0.025, 0.025 / max(sites, 1)], max(groups - 1, 1))
    low, high = value + np.subtract(ends, value) * every / one
    return float(low), float(high)


def verdict_from(groups: float, low: float, high: float, margin: float = 0) -> str:
    """Judge a difference that rests on this many groups of its rarest class."""
    if groups < FEWEST_GROUPS:
        return TOO_LITTLE
    return "tie" if low == high == 0 else verdict(low, high, margin)


def verdict(low: float, high: float, margin: float) -> str:
    """Judge the interval of a cell minus its reference. A sure loss is worse, however small."""
    if low > 0:
        return "better"
    if high < 0:
        return "worse"
    return "non-inferior" if low > -margin else "inconclusive"
