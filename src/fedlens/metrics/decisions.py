"""Fitting a rule for classes: the scale of the logits, and where to put the threshold."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from fedlens.params.evaluate import Aim
from fedlens.targets.rule import DecisionRule


class ScoreCounts(NamedTuple):
    """How many images have each probability of the positive class, from the lowest up."""

    scores: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray
    groups: tuple[int, int]
    """Those with a negative image, and those with a positive one."""

    @classmethod
    def of(cls, is_positive: np.ndarray, scores: np.ndarray, group: np.ndarray) -> "ScoreCounts":
        distinct, places = np.unique(scores, return_inverse=True)
        groups = len(set(group[~is_positive])), len(set(group[is_positive]))
        return cls(
            distinct, np.bincount(places, ~is_positive), np.bincount(places, is_positive), groups
        )

    def threshold(self, aim: Aim) -> float:
        """Return the threshold at which new patients reach the aim, on average."""
        if aim.metric == "specificity":
            sides = (self.positives[::-1], self.negatives[::-1], self.groups[::-1])
            mirrored = ScoreCounts(1 - self.scores[::-1], *sides)
            return 1 - mirrored.threshold(aim._replace(metric="sensitivity"))
        cases = round(self.positives.sum())
        rank = conformal_rank(aim.value, cases, self.groups[1] if aim.by_group else cases)
        last = np.searchsorted(self.positives.cumsum(), max(rank, 1) - 1e-3)
        lower = self.scores[:last][(self.negatives + self.positives)[:last] > 0]
        # Not the score itself, which the rounding of another machine could put on the wrong side.
        halfway = float(self.scores[last] + lower.max(initial=0)) / 2
        prevalence = cases / (cases + float(self.negatives.sum()))
        if not rank:  # With too few cases for one, take every image likelier than the average.
            return min(halfway, prevalence)
        # The aim is a floor: no likely case is given up where that spares no negative.
        negative = self.scores[:last][self.negatives[:last] > 0].max(initial=0)
        gap = float(negative + lower[lower > negative].min(initial=self.scores[last])) / 2
        return min(halfway, max(gap, prevalence, 0.5))


def conformal_rank(aim: float, cases: int, independent: int) -> int:
    """Return the place, from the lowest score up, of the first case that must be found.

    A new case scores below the k-th lowest of n with a chance of k / (n + 1). Fewer `independent`
    cases, such as patients with many images, call for a wider margin. It is 0 if none is enough.
    """
    may_miss = ((1 - aim) * (independent + 1) - 1) / independent
    return int(np.clip(math.floor(round(may_miss * cases, 9)) + 1, 0, cases))


Arrays = dict[str, np.ndarray]
_MOST_STEPS = 20
# In nats over all images. The sampling error of a fitted parameter is worth about a half.
_NEGLIGIBLE_GAIN = 0.01
# A larger slope would magnify the rounding of float32.
_STEEPEST = 100.0
# A model that is no better than chance keeps this spread of its logits, and so its ranking.
_LEAST_SPREAD = 0.1


def smoothing_for(images: float) -> float:
    """Return Platt's share of smoothing: a few right answers must not mean certainty."""
    return 2 / (images + 2)


def smoothed_shares(counts: np.ndarray) -> np.ndarray:
    """Return each class's mean probability once the logits are scaled."""
    smoothing = smoothing_for(counts.sum())
    return (1 - smoothing) * counts / counts.sum() + smoothing / len(counts)


def loss_derivatives(labels: np.ndarray, logits: np.ndarray, at: Arrays) -> Arrays:
    """Sum the cross-entropy of `slope * (logits - centre) + offsets`, and its derivatives.

    `at` has the `centre`, the `smoothing`, and as `weights` the slope and then the offsets.
    """
    classes, weights, smoothing = logits.shape[1], at["weights"], at["smoothing"]
    centred = logits - at["centre"]
    log_p = special.log_softmax(weights[0] * centred + weights[1:], axis=1)
    p, targets = np.exp(log_p), (1 - smoothing) * np.eye(classes)[labels] + smoothing / classes
    centred = centred - (p * centred).sum(axis=1, keepdims=True)
    mixed = (p * centred).sum(axis=0, keepdims=True)
    return {
        "loss": -(targets * log_p).sum(),
        "gradient": np.append(((p - targets) * centred).sum(), (p - targets).sum(axis=0)),
        "hessian": np.block(
            [[(p * centred**2).sum(), mixed], [mixed.T, np.diag(p.sum(axis=0)) - p.T @ p]]
        ),
    }


def fit_scaling(
    derivatives: Callable[[Arrays], Arrays], counts: np.ndarray, with_offsets: bool = True
) -> DecisionRule:
    """Minimise the cross-entropy by Newton's method, which needs few calls of `derivatives`.

    Each call is one exchange with real sites. `counts` are the images of each class.

    With two classes this is Platt scaling, and with more it is bias-corrected temperature scaling
    (Alexandari et al. 2020). The offsets undo what shrinkage or weights did to the classes' shares.
    """
    classes, images = len(counts), counts.sum()
    weights, centre = np.zeros(1 + classes), np.zeros(classes)
    # The first offset stays 0, since a constant in all logits changes nothing.
    offsets = np.arange(2, 1 + classes) if with_offsets else np.arange(0)

    def at(weights: np.ndarray) -> Arrays:
        smoothing = np.array(smoothing_for(images))
        return derivatives({"weights": weights, "centre": centre, "smoothing": smoothing})

    found = at(weights)
    if with_offsets:  # A shrunk head's logits vary little about their mean.
        centre = found["hessian"][0, 1:] * classes / images
        found = at(weights)
    spread = np.sqrt(found["hessian"][0, 0] / images)
    slopes = (min(_LEAST_SPREAD / spread, 1), _STEEPEST) if spread > 1e-9 else (1, 1)

    for _ in range(_MOST_STEPS):
        step = _newton_step(found, weights[0], slopes, offsets)
        if step @ found["hessian"] @ step < 2 * _NEGLIGIBLE_GAIN:
            weights = weights + step
            break
        # The first step may have to raise the loss, to bring the slope within its range.
        while (tried := at(weights + step))["loss"] > 1.001 * found["loss"] and weights[0]:
            step /= 2
        weights, found = weights + step, tried
    shifts = weights[1:] - weights[0] * centre
    return DecisionRule(temperature=1 / weights[0], offsets=shifts.tolist() if with_offsets else ())


def _newton_step(
    derivatives: Arrays, slope: float, slopes: tuple[float, float], offsets: np.ndarray
) -> np.ndarray:
    """Keep the slope within its range, and give the offsets that are best at that slope."""
    gradient, hessian, step = (
        derivatives["gradient"],
        derivatives["hessian"],
        np.zeros(len(derivatives["gradient"])),
    )
    free = np.append(0, offsets)
    change = np.linalg.lstsq(hessian[np.ix_(free, free)], -gradient[free])[0][0]
    step[0] = np.clip(slope + change, *slopes) - slope
    if len(offsets):
        remaining = -(gradient + hessian[0] * step[0])[offsets]
        step[offsets] = np.linalg.lstsq(hessian[np.ix_(offsets, offsets)], remaining)[0]
    return step
