"""Figures of a predicted number, and the moments that calibrate numbers and grades."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedlens.metrics.bounds import FEWEST_GROUPS
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.results import Results
from fedlens.metrics.scores import PooledTerms
from fedlens.metrics.validation_counts import cells
from fedlens.targets.target import DECISION

_MOST_BINS = 10


class PooledNumbers(PooledTerms):
    @property
    def class_counts(self) -> np.ndarray:
        return np.array(self.cases[:1])

    @property
    def class_groups(self) -> np.ndarray:
        return np.array(self.cases[1:])

    @property
    def estimates(self) -> dict[str, Estimate]:
        return dict(self.figures) | {"correlation": _on_fishers_scale(self.figures["correlation"])}

    @property
    def results(self) -> Results:
        if self.rows.empty:
            return Results(cases=self.size[0])
        true, said = self.rows[["label", DECISION]].to_numpy(float).T
        least = max(FEWEST_GROUPS, self.size[1] // _MOST_BINS)
        bins = cells(said, self.rows["group"].to_numpy(), least)
        agreement = [(said[at].mean(), true[at].mean(), true[at].std(ddof=1)) for at in bins]
        return Results(cases=self.size[0], agreement=agreement)


def _on_fishers_scale(correlation: Estimate) -> Estimate:
    """Give a correlation the interval of its inverse hyperbolic tangent, which is symmetric."""
    value, *draws = np.arctanh(np.clip([correlation.value, *correlation.draws], -0.9999, 0.9999))
    spread = replace(correlation, value=value, draws=np.array(draws), limits=(-np.inf, np.inf))
    low, high = np.tanh(spread.interval).tolist()
    return replace(correlation, bounds=(min(low, correlation.value), max(high, correlation.value)))


class Line(NamedTuple):
    """How the true values and the model's lie together."""

    cases: float
    true_mean: float
    said_mean: float
    true_variance: float
    said_variance: float
    covariance: float

    @classmethod
    def of(cls, sums: np.ndarray) -> "Line":
        """Read a total of `line_sums`."""
        true, said, *squares = sums[1:] / max(sums[0], 1)
        products = (true * true, said * said, true * said)
        return cls(sums[0], true, said, *np.subtract(squares, products))


def line_sums(true: np.ndarray, said: np.ndarray) -> np.ndarray:
    return np.array([len(true), true.sum(), said.sum(), true @ true, said @ said, true @ said])
