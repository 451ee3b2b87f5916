"""Ridge regression from sums of products, which do not depend on who holds which image.

The sums are the upper triangle of `rows.T @ rows`, where a row is inputs, a 1, and targets.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fedlens.errors import FederationError

# As a share of the mean variance. A feature that is nearly constant in training would
# otherwise be blown up wherever it does fire.
VARIANCE_FLOOR = 0.01
_WIDE = 1024


def packed_size(width: int, outputs: int) -> int:
    return (width + 1 + outputs) * (width + 2 + outputs) // 2


def packed(products: np.ndarray) -> np.ndarray:
    return lapack.dtrttp(products.T, uplo="L")[0]


def unpacked(products: np.ndarray) -> np.ndarray:
    lower = lapack.dtpttr(int((2 * len(products)) ** 0.5), products, uplo="L")[0]
    return lower + np.tril(lower, -1).T


class Moments(NamedTuple):
    input_means: np.ndarray
    target_means: np.ndarray
    covariance: np.ndarray
    """Of the inputs. Only its lower triangle is filled."""
    with_targets: np.ndarray
    weight: float
    """Of all rows."""

    @classmethod
    def of(cls, products: np.ndarray, outputs: int) -> "Moments":
        size = int((2 * len(products)) ** 0.5)
        width, moments = size - 1 - outputs, lapack.dtpttr(size, products, uplo="L")[0]
        moments /= (weight := float(moments[width, width]))
        means = np.append(moments[width, :width], moments[width:, width])
        mean_square = np.diag(moments)[:width].mean()
        moments -= np.outer(means, means).T
        if not np.diag(moments)[:width].mean() > 1e-12 * mean_square:
            raise FederationError(
                "The backbone gives every training image the same features, so no head can be "
                "fitted. Check the images, and use pretrained weights."
            )
        inputs, targets = slice(width), slice(width + 1, None)
        covariances = (moments[inputs, inputs], moments[targets, inputs].T)
        return cls(means[inputs], means[targets], *covariances, weight)

    def regression(self, rows: int, used: np.ndarray | None = None) -> "Regression":
        """Decompose the covariance once, for every ridge. Only `used` inputs get a weight."""
        width = len(self.covariance)
        used = np.arange(width) if used is None else used
        covariance = self.covariance[np.ix_(used, used)] if len(used) < width else self.covariance
        variances, axes = _principal_axes(covariance, rows)
        return Regression(self, used, variances.clip(0), axes, np.diag(covariance).mean())


class Regression(NamedTuple):
    """A ridge is a multiple of the mean variance."""

    moments: Moments
    used: np.ndarray
    variances: np.ndarray
    axes: np.ndarray
    mean_variance: float

    def heads(self, ridges: np.ndarray) -> np.ndarray:
        """Return a (width + 1, outputs) head for each ridge.

        Its last row, the bias, has no penalty.
        """
        moments, heads = self.moments, []
        along_axes = self.axes.T @ moments.with_targets[self.used]
        for penalty in ridges * self.mean_variance:
            weights = np.zeros_like(moments.with_targets)
            weights[self.used] = self.axes @ (along_axes / (self.variances + penalty)[:, None])
            heads.append(np.vstack([weights, moments.target_means - moments.input_means @ weights]))
        return np.stack(heads)

    def hat_factor(self, ridge: float) -> np.ndarray:
        """Return what turns rows of inputs, with their 1, into a root of the hat matrix."""
        factor = np.zeros((len(self.moments.covariance) + 1, 1 + len(self.variances)))
        factor[self.used, 1:] = self.axes / np.sqrt(self.variances + ridge * self.mean_variance)
        factor[-1] = np.append(1, -self.moments.input_means @ factor[:-1, 1:])
        return factor / np.sqrt(self.moments.weight)


def errors_when_left_out(root: np.ndarray, errors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Turn a fit's errors into each row's error under the fit without its group.

    `root @ root.T` is the hat matrix of these rows, and `groups` are numbered from 0.
    """
    order, left_out = np.argsort(groups, kind="stable"), np.empty_like(errors)
    sizes = np.bincount(groups)[groups[order]]
    for size in np.unique(sizes):
        rows = order[sizes == size].reshape(-1, size)
        left_out[rows] = np.linalg.solve(np.eye(size) - root[rows] @ root[rows].mT, errors[rows])
    return left_out


def _principal_axes(covariance: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Fewer rows than inputs span few axes, and finding those alone is many times quicker."""
    if len(covariance) <= max(rows, _WIDE):
        return np.linalg.eigh(covariance)
    triangle, order, rank, _ = lapack.dpstrf(covariance, lower=True)
    basis, factor = np.linalg.qr(np.tril(triangle[:, :rank])[np.argsort(order)])
    variances, axes = np.linalg.eigh(factor @ factor.T)
    return variances, basis @ axes
