"""Fitting a temperature and an offset for each class, from sums over images.

With two classes this is Platt scaling, and with more it is bias-corrected temperature scaling
(Alexandari et al. 2020). The offsets undo what shrinkage or weights did to the classes' shares.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from fedlens.metrics.decisions import DecisionRule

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
    found: Arrays, slope: float, slopes: tuple[float, float], offsets: np.ndarray
) -> np.ndarray:
    """Keep the slope within its range, and give the offsets that are best at that slope."""
    gradient, hessian, step = found["gradient"], found["hessian"], np.zeros(len(found["gradient"]))
    free = np.append(0, offsets)
    change = np.linalg.lstsq(hessian[np.ix_(free, free)], -gradient[free])[0][0]
    step[0] = np.clip(slope + change, *slopes) - slope
    if len(offsets):
        remaining = -(gradient + hessian[0] * step[0])[offsets]
        step[offsets] = np.linalg.lstsq(hessian[np.ix_(offsets, offsets)], remaining)[0]
    return step
