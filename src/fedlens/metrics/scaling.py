"""Fitting a temperature from sums."""

import math

import numpy as np
from scipy import interpolate, special

from fedlens.metrics import calibration
from fedlens.metrics.validation_counts import rounded

TEMPERATURE_GRID = np.geomspace(*calibration.TEMPERATURES, 33)


def temperature_losses(labels: np.ndarray, logits: np.ndarray, pooled_images: int) -> np.ndarray:
    targets = calibration.smoothed_targets(labels, logits.shape[1], pooled_images)
    scaled = special.log_softmax(logits / TEMPERATURE_GRID[:, None, None], axis=-1)
    return rounded(-(targets * scaled).sum(axis=(1, 2)), bits=13)


def temperature_from(losses: np.ndarray) -> float:
    curve = interpolate.CubicSpline(np.log(TEMPERATURE_GRID), np.log(losses))
    places = np.linspace(curve.x[0], curve.x[-1], 20_001)
    return math.exp(places[curve(places).argmin()])
