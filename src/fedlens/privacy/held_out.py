"""What a private model may learn from validation patients: noisy histograms, and one noisy sum.

No patient both trains and validates, so these spend the run's whole epsilon on other patients than
training did. A normal law that is fitted to a histogram averages the noise of its bins.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, softmax

from fedlens.models.bundle import Guarantee
from fedlens.models.checkpoint import Arrays
from fedlens.privacy.noise import Keystream

BINS = 33
SHARES = {"scores": 0.65, "vectors": 0.15, "quality": 0.12, "likeness": 0.08}
"""Of the budget, in 1 / noise². The scores calibrate, and the rest gives the limits."""

_MEANS, _DEVIATIONS = (
    grid.ravel() for grid in np.meshgrid(np.arange(-4, BINS + 4, 1 / 8), np.geomspace(0.2, 16, 40))
)


class Bins(NamedTuple):
    """Equal bins over a public range. The first and the last also take what lies beyond it."""

    low: float
    high: float

    @property
    def width(self) -> float:
        return (self.high - self.low) / BINS

    def of(self, values: np.ndarray) -> np.ndarray:
        places = (np.nan_to_num(values) - self.low) / self.width
        return places.clip(0, BINS - 1).astype(int)


LOG_ODDS = Bins(-13.2, 13.2)


@dataclass(frozen=True)
class HeldOutNoise:
    guarantee: Guarantee
    secret: str
    """It stays with the images. With it, the same statistic gets the same noise again."""
    releases: int = 1
    """How many share the budget of the scores: one for each finding, or cut of the grades."""

    def histograms(
        self, name: str, bins: np.ndarray, groups: np.ndarray, rows: np.ndarray, count: int
    ) -> Arrays:
        """Count each group once, in `count` histograms. Each image has a bin in one of them."""
        exact = np.zeros((count, BINS))
        np.add.at(exact, (rows, bins), 1 / pd.Series(groups).groupby(groups).transform("size"))
        return self._with_facts(name, exact, len(set(groups)), 1)

    def side_by_side(self, name: str, bins: np.ndarray, groups: np.ndarray) -> Arrays:
        """Count each group once in the histogram of each column of `bins`."""
        exact = pd.DataFrame(np.eye(BINS)[bins].reshape(len(bins), -1)).groupby(groups).mean()
        totals = exact.sum().to_numpy().reshape(-1, BINS)
        return self._with_facts(name, totals, len(exact), len(totals) ** 0.5)

    def added(self, name: str, exact: np.ndarray, sensitivity: float = 1) -> np.ndarray:
        key = hashlib.sha256(f"{self.secret} {name}".encode() + exact.round(6).tobytes()).digest()
        return exact + sensitivity * self._deviation(name) * Keystream(key).normal(exact.shape)

    def _with_facts(self, name: str, exact: np.ndarray, groups: int, sensitivity: float) -> Arrays:
        return {
            name: self.added(name, exact, sensitivity),
            f"{name}_facts": np.array([groups, (sensitivity * self._deviation(name)) ** 2]),
        }

    def _deviation(self, name: str) -> float:
        from fedlens.privacy.accounting import gaussian_noise  # Opacus is slow to import.

        share = SHARES[name] / (self.releases if name == "scores" else 1)
        return gaussian_noise(self.guarantee.epsilon, self.guarantee.delta) / share**0.5


class Normal(NamedTuple):
    """The law of a new value. Its deviation has the doubt about its mean in it."""

    size: float
    mean: float
    deviation: float
    size_error: float = 0

    @property
    def moments(self) -> np.ndarray:
        """The count, sum and sum of squares of a sample with this mean and deviation."""
        count = round(self.size)
        squares = count * self.mean**2 + max(count - 1, 0) * self.deviation**2
        return np.array([count, count * self.mean, squares])


def fit_normal(
    histogram: np.ndarray, variance: float, bins: Bins, prior: Normal, doubt: tuple[float, float]
) -> Normal:
    """Return the posterior of a normal law, from counts that each have noise of this variance.

    `doubt` is the prior's own: the deviation of its mean, and that of its deviation's logarithm.
    """
    below = ndtr((np.arange(1, BINS) - _MEANS[:, None]) / _DEVIATIONS[:, None])
    shares = np.diff(below, prepend=0, append=1)
    precision = 1 / (variance + histogram.clip(1))  # The patients are a sample, too.
    errors = histogram - prior.size * shares
    # The count is a linear term, so it can be integrated out.
    pull, spread = (shares * errors) @ precision, np.square(shares) @ precision
    count_variances = prior.size_error**2 / (1 + spread * prior.size_error**2)
    means, deviations = bins.low + bins.width * _MEANS, bins.width * _DEVIATIONS
    misfit = np.square(errors) @ precision - pull**2 * count_variances
    misfit += np.log1p(spread * prior.size_error**2) + ((means - prior.mean) / doubt[0]) ** 2
    weights = softmax(-(misfit + (np.log(deviations / prior.deviation) / doubt[1]) ** 2) / 2)
    counts = prior.size + pull * count_variances
    count, mean = float(weights @ counts), float(weights @ means)
    return Normal(
        max(count, 0),
        mean,
        float(weights @ (deviations**2 + (means - mean) ** 2)) ** 0.5,
        float(weights @ (count_variances + (counts - count) ** 2)) ** 0.5,
    )


def fit_anywhere(histogram: np.ndarray, facts: np.ndarray, bins: Bins) -> Normal:
    """Fit all groups' values, knowing only the range. Under much noise, the law fills that."""
    prior = Normal(facts[0], (bins.low + bins.high) / 2, 1.5 * bins.width)
    return fit_normal(histogram, facts[1], bins, prior, (bins.high - bins.low, 0.8))


def fit_by_class(histograms: np.ndarray, facts: np.ndarray, positive: int | None) -> list[Normal]:
    """Fit each class's log odds: of the `positive` class or, without one, of its own.

    A rare class is mostly noise, so it leans on where all groups lie.
    """
    (groups, variance), classes = facts, len(histograms)
    sign = 1 if positive is None else -1  # Most images are of their likeliest class, and negative.
    usual = Normal(groups, sign * 0.8, 1.2)
    whole = fit_normal(histograms.sum(axis=0), classes * variance, LOG_ODDS, usual, (1.2, 0.5))
    shifts, doubt = np.zeros(classes), (whole.deviation, 0.2)
    if positive is not None:  # A model that is of any use scores its positives higher.
        shifts = np.where(np.arange(classes) == positive, 0.75, -0.3) * whole.deviation
        doubt = (0.45 * whole.deviation, 0.2)
    share = groups / classes
    priors = (Normal(share, whole.mean + by, 0.75 * whole.deviation, share) for by in shifts)
    pairs = zip(histograms, priors, strict=True)
    return [fit_normal(values, variance, LOG_ODDS, prior, doubt) for values, prior in pairs]
