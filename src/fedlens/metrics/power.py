"""How many positive patients a test set needs."""

import bisect

import numpy as np
from scipy import special, stats

from fedlens.metrics.bounds import FEWEST_GROUPS, Z
from fedlens.metrics.intervals import UNSEEN_DIFFERENCE

MOST = 1_000_000


def gain_variance(aucs: tuple[float, float], correlation: float, prevalence: float) -> float:
    """Of two AUCs' difference, times the positives, if scores are normal in each class."""

    def covariance(first: float, second: float, shared: float) -> float:
        both = stats.multivariate_normal(cov=[[1, shared / 2], [shared / 2, 1]], seed=0)
        return both.cdf(special.ndtri([first, second])) - first * second

    each = sum(covariance(auc, auc, 1) for auc in aucs) - 2 * covariance(*aucs, correlation)
    return float(each / (1 - prevalence))


def gain_power(positives: int, gain: float, variance: float, sites: int = 1) -> float:
    """The chance that a paired gain gets its verdict, in a report that judges this many sites."""
    error = (variance / positives) ** 0.5
    stated = (variance / (positives - 1) + (UNSEEN_DIFFERENCE / positives) ** 2) ** 0.5
    bar = special.stdtrit(positives - 1, 1 - 0.025 / sites) * stated
    return float(special.ndtr((abs(gain) - bar) / max(error, 1e-12)))


def positives_for_gain(gain: float, variance: float, power: float, sites: int = 1) -> int:
    sizes = range(FEWEST_GROUPS, MOST)
    return sizes.start + bisect.bisect_left(
        sizes, power, key=lambda n: gain_power(n, gain, variance, sites)
    )


def sensitivity_power(
    positives: np.ndarray, least: float, expected: float, widening: float = 1
) -> np.ndarray:
    """The chance that the report's 95% interval of the sensitivity lies above `least`."""
    z = Z * widening
    # The fewest found cases that lift Wilson's lower end above it, and then Jeffreys' too.
    found = np.floor(positives * least + z * np.sqrt(positives * least * (1 - least))) + 1
    while True:
        below = special.betainc(found + 0.5, np.maximum(positives - found, 0) + 0.5, least)
        if not (short := (found < positives) & (below >= special.ndtr(-z))).any():
            return stats.binom.sf(found - 1, positives, expected)
        found = found + short


def positives_for_sensitivity(
    least: float, expected: float, power: float, widening: float = 1
) -> int | None:
    """None if no study of a possible size would do."""
    for most in (1000, MOST // 10) if expected > least else ():
        sizes = np.arange(1, most)
        if (enough := sensitivity_power(sizes, least, expected, widening) >= power).any():
            return int(sizes[enough.argmax()])
    return None
