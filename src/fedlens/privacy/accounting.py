"""From noise to epsilon and back, for Poisson-sampled Gaussian steps."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.accountants.analysis import rdp
from scipy import optimize, special

# The numerical accountant's error, which it adds to its answer: relative, and at least.
_ERROR, _LEAST_ERROR = 0.003, 0.0005
# Beyond this it is slow and then overflows, and such an epsilon promises nothing anyway.
_MOST_FOR_PRV = 100
_NEAR_ENOUGH = 0.997
_ORDERS = RDPAccountant.DEFAULT_ALPHAS


class Charge(NamedTuple):
    noise_multiplier: float
    sample_rate: float
    steps: int


def epsilon_of(charges: Iterable[Charge], delta: float, quick: bool = False) -> float:
    """Return an upper bound for all of them together.

    With sampling, a quick one is a tenth looser.
    """
    steps: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        steps[charge.noise_multiplier, charge.sample_rate] += charge.steps
    merged = tuple(Charge(*kind, count) for kind, count in sorted(steps.items()))
    return _epsilon(merged, delta, quick)


@lru_cache(4096)
def _epsilon(charges: tuple[Charge, ...], delta: float, quick: bool) -> float:
    if not charges:
        return 0.0
    if all(charge.sample_rate == 1 for charge in charges):
        # Without sampling, the steps add up to one Gaussian mechanism, whose epsilon is exact.
        noise = sum(charge.steps / charge.noise_multiplier**2 for charge in charges) ** -0.5
        if _gaussian_delta(0, noise) <= delta:
            return 0.0
        most = 10 / noise + noise**-2
        return optimize.brentq(lambda epsilon: _gaussian_delta(epsilon, noise) - delta, 0, most)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of loose Renyi orders, and of log(0) at a rate of 1.
        renyi = sum(steps * _renyi_of_a_step(noise, rate) for noise, rate, steps in charges)
        bound = float(rdp.get_privacy_spent(orders=_ORDERS, rdp=renyi, delta=delta)[0])
        if not quick and bound <= _MOST_FOR_PRV:
            numerical, error = PRVAccountant(), max(_ERROR * bound, _LEAST_ERROR)
            numerical.history = list(charges)
            # It refuses where its own rounding is too large. Renyi's bound holds there too.
            with suppress(RuntimeError, ValueError):
                bound = min(bound, float(numerical.get_epsilon(delta, eps_error=error)))
    return max(bound, 0.0)


@lru_cache(1024)
def _renyi_of_a_step(noise: float, rate: float) -> np.ndarray:
    return rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS)


def _gaussian_delta(epsilon: float, noise: float) -> float:
    """Balle and Wang 2018, theorem 8."""
    near, far = 1 / (2 * noise) - epsilon * noise, -1 / (2 * noise) - epsilon * noise
    return special.ndtr(near) - math.exp(epsilon + special.log_ndtr(far))


def gaussian_noise(epsilon: float, delta: float) -> float:
    """Return the multiplier at which a single release spends `epsilon`."""
    return optimize.brentq(lambda noise: _gaussian_delta(epsilon, noise) - delta, 1e-5, 1e12)


def least_noise(epsilon_at: Callable[[float], float], target: float, guess: float) -> float:
    """Return a multiplier whose epsilon is just under the target, and never over it."""
    aim, too_little, enough, noise = target * (1 + _NEAR_ENOUGH) / 2, 0.0, math.inf, guess
    while too_little < 0.9999 * enough:
        spent = epsilon_at(noise)
        if spent > target:
            too_little = noise
        elif spent >= _NEAR_ENOUGH * target:
            return noise
        else:
            enough = noise
        # Epsilon falls about as 1 / noise. Where that guess gains too little, bisect.
        noise *= min(max(spent / aim, 0.5), 2)
        margin = (enough - too_little) / 10
        if enough < math.inf and too_little and not too_little + margin < noise < enough - margin:
            noise = (too_little + enough) / 2
    return enough
