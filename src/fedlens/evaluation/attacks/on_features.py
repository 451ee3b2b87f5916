"""Attacks on a statistic of features. Each scores candidates, and members tend to score high.

The attacker holds the candidates and other images of their kind, which are the reference.
"""

import numpy as np

from fedlens.methods.ridge import VARIANCE_FLOOR

# As a share of the mean variance. A small reference estimates only the largest components.
_SHRINKAGE = 2.0
_RIDGE = 1e-6


class Reference:
    """The centre of other images of the same kind, and their whitening."""

    def __init__(self, features: np.ndarray) -> None:
        self.centre, variances = features.mean(axis=0), features.var(axis=0)
        self._scale = np.sqrt(variances + VARIANCE_FLOOR * variances.mean()).clip(1e-12)
        rows = (features - self.centre) / self._scale
        variances, axes = np.linalg.eigh(rows @ rows.T / len(rows))
        self._root = (axes / np.sqrt(len(rows) * (variances.clip(0) + _SHRINKAGE))).T @ rows

    def by_mean(self, features: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Score by how far a mean, or a multiple of it, leans towards each (Homer et al. 2008)."""
        towards = mean - self.centre * (mean @ self.centre) / (self.centre @ self.centre or 1)
        return self.by_change(features, towards)

    def by_change(self, features: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Score by how far each lies along the difference of a mean from the reference's."""
        return self._whitened_products(features, change / self._scale)

    def by_head(self, features: np.ndarray, labels: np.ndarray, head: np.ndarray) -> np.ndarray:
        """Score by the margin under a (width, classes) head, less what all of a class share.

        A head is a weighted sum of its training images, and whitening leaves each one's own part.
        """
        margins = self._whitened_products(features, head * self._scale[:, None])
        return margins[np.arange(len(labels)), labels] - margins.mean(axis=1)

    def _whitened_products(self, features: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        whitened = vectors - self._root.T @ (self._root @ vectors)
        return (features - self.centre) / self._scale @ whitened


def by_leverage(features: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Score by a low leverage under a Gram matrix, a covariance, or rows of features themselves."""
    is_gram = matrix.shape[0] == matrix.shape[1] and np.allclose(matrix, matrix.T)
    gram = _with_ridge(matrix if is_gram else matrix.T @ matrix)
    return -(features * np.linalg.solve(gram, features.T).T).sum(axis=1)


def labels_from_products(inputs: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Read labels from the Gram matrix of inputs and one-hot labels, by least squares."""
    width = inputs.shape[1]
    head = np.linalg.solve(_with_ridge(products[:width, :width]), products[:width, width:])
    return (inputs @ head).argmax(axis=1)


def _with_ridge(gram: np.ndarray) -> np.ndarray:
    return gram + _RIDGE * np.abs(np.diag(gram)).mean() * np.eye(len(gram))


def by_whitening(features: np.ndarray, centre: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """Score by a short length under a whitening that was fitted to the members."""
    return -np.square((features - centre) @ whitening.T).sum(axis=1)
