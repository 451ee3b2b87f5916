"""Ridge regression from sums of products, which do not depend on who holds which image.

The sums are the upper triangle of `rows.T @ rows`, where a row is inputs, a 1, and targets.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fedlens.errors import FederationError

_WIDE = 1024


def packed_size(width: int, outputs: int) -> int:
    return (width + 1 + outputs) * (width + 2 + outputs) // 2


def packed(products: np.ndarray) -> np.ndarray:
    return lapack.dtrttp(products.T, uplo="L")[0]


class Moments(NamedTuple):
    input_means: np.ndarray
    target_means: np.ndarray
    covariance: np.ndarray
    """Of the inputs. Only its lower triangle is filled."""
    with_targets: np.ndarray

    @classmethod
    def of(cls, products: np.ndarray, outputs: int) -> "Moments":
        size = int((2 * len(products)) ** 0.5)
        width, moments = size - 1 - outputs, lapack.dtpttr(size, products, uplo="L")[0]
        moments /= moments[width, width]
        means = np.append(moments[width, :width], moments[width:, width])
        mean_square = np.diag(moments)[:width].mean()
        moments -= np.outer(means, means).T
        if not np.diag(moments)[:width].mean() > 1e-12 * mean_square:
            raise FederationError(
                "The backbone gives every training image the same features, so no head can be "
                "fitted. Check the images, and use pretrained weights."
            )
        inputs, targets = slice(width), slice(width + 1, None)
        return cls(
            means[inputs], means[targets], moments[inputs, inputs], moments[targets, inputs].T
        )

    def solve(self, ridges: np.ndarray, rows: int, used: np.ndarray | None = None) -> np.ndarray:
        """For each ridge, a (width + 1, outputs) head whose last row, the bias, has no penalty.

        A ridge is a multiple of the mean variance. Inputs that are not `used` get no weight.
        """
        width = len(self.covariance)
        used = np.arange(width) if used is None else used
        covariance = self.covariance[np.ix_(used, used)] if len(used) < width else self.covariance
        variances, axes = _principal_axes(covariance, rows)
        along_axes, heads = axes.T @ self.with_targets[used], []
        for penalty in ridges * np.diag(covariance).mean():
            weights = np.zeros_like(self.with_targets)
            weights[used] = axes @ (along_axes / (variances.clip(0) + penalty)[:, None])
            heads.append(np.vstack([weights, self.target_means - self.input_means @ weights]))
        return np.stack(heads)


def _principal_axes(covariance: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Fewer rows than inputs span few axes, and finding those alone is many times quicker."""
    if len(covariance) <= max(rows, _WIDE):
        return np.linalg.eigh(covariance)
    triangle, order, rank, _ = lapack.dpstrf(covariance, lower=True)
    basis, factor = np.linalg.qr(np.tril(triangle[:, :rank])[np.argsort(order)])
    variances, axes = np.linalg.eigh(factor @ factor.T)
    return variances, basis @ axes
