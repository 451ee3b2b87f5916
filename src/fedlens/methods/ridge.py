"""Ridge regression: one solver, for rows of features and for sums of their products.

The sums do not depend on who holds which image. They are the upper triangle of `rows.T @ rows`,
where a row is inputs, a 1, and targets.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from fedlens.errors import FederationError

# As a share of the mean variance. A feature that is nearly constant in training would
# otherwise be blown up wherever it does fire.
VARIANCE_FLOOR = 0.01
_WIDE, _ROUNDING = 1024, 1e-14


class Ridge(NamedTuple):
    """The principal axes of centred inputs. They solve for any penalty and any targets."""

    variances: np.ndarray
    axes: np.ndarray
    """(inputs, components)."""

    @classmethod
    def of_covariance(cls, covariance: np.ndarray, rows: int | None = None) -> "Ridge":
        """Decompose a lower triangle. Few `rows` span few axes, which are far quicker to find."""
        if rows is None or len(covariance) <= max(rows, _WIDE):
            variances, axes = np.linalg.eigh(covariance)
            return cls(variances.clip(0), axes)
        triangle, order, rank, _ = lapack.dpstrf(covariance, lower=True)
        return cls.of_rows(np.tril(triangle[:, :rank])[np.argsort(order)].T)

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> "Ridge":
        """Decompose `rows.T @ rows`, through the smaller of the rows' two Gram matrices."""
        if len(rows) > rows.shape[1]:
            return cls.of_covariance(rows.T @ rows)
        variances, axes = np.linalg.eigh(rows @ rows.T)
        kept = variances > _ROUNDING * variances.max(initial=0)
        return cls(variances[kept], rows.T @ axes[:, kept] / np.sqrt(variances[kept]))

    def weights(self, with_targets: np.ndarray, penalty: float) -> np.ndarray:
        """Solve for the weights, from the inputs' products with the targets."""
        return self.axes @ (self.axes.T @ with_targets / (self.variances + penalty)[:, None])

    def whitening(self, penalty: float) -> np.ndarray:
        """Return what turns centred inputs into a root of the hat matrix."""
        return self.axes / np.sqrt(self.variances + penalty)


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
        moments = blas.dsyr(-1, means, lower=True, a=moments, overwrite_a=True)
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
        ridge = Ridge.of_covariance(covariance, rows)
        return Regression(self, used, ridge, np.diag(covariance).mean())

    def head(self, weights: np.ndarray) -> np.ndarray:
        """Append the bias, which has no penalty, as a last row."""
        return np.vstack([weights, self.target_means - self.input_means @ weights])


class Regression(NamedTuple):
    """The heads that some moments give. A ridge is a multiple of the mean variance."""

    moments: Moments
    used: np.ndarray
    solver: Ridge
    mean_variance: float

    def heads(self, ridges: np.ndarray) -> np.ndarray:
        """Return a (width + 1, outputs) head for each ridge."""
        with_targets = self.moments.with_targets
        weights = np.zeros((len(ridges), *with_targets.shape))
        for filled, penalty in zip(weights, ridges * self.mean_variance, strict=True):
            filled[self.used] = self.solver.weights(with_targets[self.used], penalty)
        return np.stack(list(map(self.moments.head, weights)))

    def hat_factor(self, ridge: float) -> np.ndarray:
        """Return what turns rows of inputs, with their 1, into a root of the hat matrix."""
        factor = np.zeros((len(self.moments.covariance) + 1, 1 + len(self.solver.variances)))
        factor[self.used, 1:] = self.solver.whitening(ridge * self.mean_variance)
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
