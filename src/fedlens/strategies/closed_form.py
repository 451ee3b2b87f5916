"""A ridge head on frozen features: Fanì et al. 2024, Fed3R.

Sums of features and of their products do not depend on who holds which image, so the head equals
the centralized one under any skew.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from fedlens.errors import FederationError
from fedlens.models.checkpoint import (
    FEATURE_MEAN,
    FEATURE_SCALE,
    HEAD_BIAS,
    HEAD_WEIGHT,
    Arrays,
    Checkpoint,
    prefixed,
)
from fedlens.params.strategies import ClosedFormOptions
from fedlens.strategies.base import Round, Strategy
from fedlens.strategies.protocol import EXTRA, Report, Sites

RIDGES = np.logspace(-3, 2, 11)
SCALES = np.logspace(-1, 3, 81)
UNTUNED_RIDGE = 1.0
# Near 1/2, a probability moves by a quarter of its logit, and two outputs differ by twice that.
UNTUNED_SCALE = 2.0


class ClosedForm(Strategy):
    Options = ClosedFormOptions

    def run_round(
        self, sites: Sites, start: Checkpoint, this: Round
    ) -> tuple[Checkpoint, dict[str, Report]]:
        classes, width = start.parameters[HEAD_WEIGHT].shape
        size = width + 1 + classes
        task = this.task("products", start.arrays, {"products": (size * (size + 1) // 2,)})
        total = sites.sum(replace(task, fine=True))
        ridges, scales = self._candidates(can_choose=this.validators is not None)
        heads = solve_ridge(total.arrays["products"], classes, ridges)
        ridge = scale = 0
        if this.validators is not None and len(ridges) * len(scales) > 1:
            sent = start.arrays | prefixed(EXTRA, {"heads": heads, "scales": scales})
            shape = (len(ridges), len(scales))
            task = this.task("try_heads", sent, {"true": shape, "any": shape, "images": ()})
            ridge, scale = _lowest_loss(this.validators.sum(task).arrays)
        self.state = {"ridge": np.array(ridges[ridge]), "scale": np.array(scales[scale])}
        head = (heads[ridge] * scales[scale]).astype(np.float32)
        fitted = {HEAD_WEIGHT: head[:-1].T.copy(), HEAD_BIAS: head[-1]}
        return replace(start, parameters=start.parameters | fitted), total.reports

    def _candidates(self, can_choose: bool) -> tuple[np.ndarray, np.ndarray]:
        ridge, scale = self.options.ridge, self.options.scale
        if not can_choose and not (ridge and scale):
            ridge, scale = ridge or UNTUNED_RIDGE, scale or UNTUNED_SCALE
            self.notes.append(
                f"With no validation images to choose on, the closed-form head has ridge {ridge:g} "
                f"and scale {scale:g}. Raise data.split.val, or set both in train.closed_form."
            )
        return np.array([ridge]) if ridge else RIDGES, np.array([scale]) if scale else SCALES


def head_inputs(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Features as the head's weights meet them, with a 1 for its bias."""
    standardized = (features.astype(np.float64) - arrays[FEATURE_MEAN]) / arrays[FEATURE_SCALE]
    return np.column_stack([standardized, np.ones(len(features))])


def feature_products(batches: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Arrays:
    """A site's part of the sum, from batches of head inputs, one-hot labels and image weights."""
    total = np.zeros(())
    for inputs, targets, weights in batches:
        rows = np.column_stack([inputs, targets])
        total = total + (rows.T * weights) @ rows
    return {"products": total[np.triu_indices(len(total))]}


def solve_ridge(products: np.ndarray, classes: int, ridges: np.ndarray) -> np.ndarray:
    """For each ridge, a (width + 1, classes) head whose last row, the bias, has no penalty."""
    size = int((2 * len(products)) ** 0.5)
    moments = np.zeros((size, size))
    moments[np.triu_indices(size)] = products
    width = size - 1 - classes
    moments = (moments + np.triu(moments, 1).T) / moments[width, width]
    means = moments[width]
    covariance = moments - np.outer(means, means)
    variances, axes = np.linalg.eigh(covariance[:width, :width])
    if not variances.mean() > 1e-12 * np.diag(moments)[:width].mean():
        raise FederationError(
            "The backbone gives every training image the same features, so no head can be fitted. "
            "Check the images, and use pretrained weights."
        )
    along_axes = axes.T @ covariance[:width, width + 1 :]
    heads = []
    for ridge in ridges:
        weights = axes @ (along_axes / (variances.clip(0) + ridge * variances.mean())[:, None])
        heads.append(np.vstack([weights, means[width + 1 :] - means[:width] @ weights]))
    return np.stack(heads)


def head_losses(
    batches: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    heads: np.ndarray,
    scales: np.ndarray,
) -> Arrays:
    """A site's validation loss for each head and scale: on the true class, and on any class."""
    (true, anyone), images = np.zeros((2, len(heads), len(scales))), 0
    for inputs, targets, weights in batches:
        losses = -log_softmax((inputs @ heads)[:, None] * scales[:, None, None], axis=-1)
        true = true + (losses * targets).sum(axis=-1) @ weights
        anyone = anyone + losses.mean(axis=-1) @ weights
        images += len(inputs)
    return {"true": true, "any": anyone, "images": np.array(images)}


def _lowest_loss(total: Arrays) -> tuple[int, int]:
    # Platt's smoothing: a few images that are all right must not drive the scale to its limit.
    smoothing = 2 / (total["images"] + 2)
    loss = (1 - smoothing) * total["true"] + smoothing * total["any"]
    ridge, scale = np.unravel_index(loss.argmin(), loss.shape)
    return int(ridge), int(scale)
