"""The lesion head: a ridge regression from each patch's tokens to its share of lesion.

One `sum` fits it: of Gram matrices, which gives the pooled head whoever holds which mask, or
of the sites' own heads, which have noise.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np
import torch
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.special import stdtrit
from torch import Tensor
from torch.nn import functional

from fedlens.methods.ridge import VARIANCE_FLOOR, Moments, packed, packed_size
from fedlens.models.checkpoint import LESION_HEAD, OUTLINE_CUT, Arrays
from fedlens.models.kernels import linear
from fedlens.models.readout import SUBDIVISION
from fedlens.seeds import generator

MASKS = "masks"
# Raise this when a change here, or in how masks are read, changes a site's products.
PRODUCTS_VERSION = 3
_OUTPUTS = SUBDIVISION**2
_BAND, _IMAGES_IN_A_PRODUCT = 192, 4
FALSE_OUTLINES = 0.1
"""The share of the training images with an empty mask that may get an outline.

The head has seen them, so new images get a few more.
"""
_LESION_WEIGHT, _BORDER_WEIGHT, _LEAST_AREA = 0.1, 0.2, 0.005
_FEWEST_HEALTHY, _LEAST_PEAK = 5, 0.02
# How far a typical image may move a head, in deviations of its noise.
_SEPARATION = 1.2
# This many masks hide each other as well as that noise does. So do as many as there are channels.
_ENOUGH_MASKS = 420
_RIDGE_UNDER_NOISE = 100

Example: TypeAlias = tuple[Sequence[Tensor], Tensor]
"""Each branch's patches, and their mask: (size, size), or one such for each of several labels."""


def lesion_ridge(masks: float) -> float:
    """Return the ridge, as a multiple of each channel's variance. Few masks need a strong one."""
    return 0.1 + 5 / masks


def ridge_under_noise(masks: float, width: int) -> float:
    """Return a stronger ridge, under which the noise is small beside what all images share."""
    unhidden = max(1 / masks - 1 / min(_ENOUGH_MASKS, width), 0)
    return lesion_ridge(masks) + _RIDGE_UNDER_NOISE * unhidden


def product_sizes(channels: Mapping[str, int], labels: int = 1) -> dict[str, int]:
    return {path: packed_size(width, labels * _OUTPUTS) for path, width in channels.items()}


def lesion_products(
    channels: Mapping[str, int], examples: Iterable[Example], views: int, labels: int = 1
) -> Arrays:
    """Return a site's part of the sum."""
    sizes = {path: width + 1 + labels * _OUTPUTS for path, width in channels.items()}
    totals = {path: torch.zeros(size, size, dtype=torch.float64) for path, size in sizes.items()}
    count, left = 0, iter(examples)
    while batch := list(islice(left, _IMAGES_IN_A_PRODUCT)):
        count += len(batch)
        for branch, total in enumerate(totals.values()):
            rows = _weighted_rows([(grids[branch], mask) for grids, mask in batch], views)
            for at in range(0, len(rows), _BAND):  # Bands spare most of the lower triangle.
                total[at : at + _BAND, at:] += linear(rows[at:], rows[at : at + _BAND]).T.cpu()
    products = {path: packed(total.numpy()) for path, total in totals.items()}
    return products | {MASKS: np.array(count // views)}


def _weighted_rows(batch: Sequence[tuple[Tensor, Tensor]], views: int) -> Tensor:
    """Return (channels, a 1 and the targets; all patches), times the roots of their weights."""
    targets = [_targets(grid, mask) for grid, mask in batch]
    channels, places = len(batch[0][0]), targets[0][0].numel()
    rows = targets[0].new_empty(channels + 1 + len(targets[0]), len(batch), places)
    for own, (grid, _), shares in zip(rows.unbind(1), batch, targets, strict=True):
        own[channels] = roots = (_patch_weights(shares).flatten() / (views * places)).sqrt()
        torch.mul(grid.flatten(1), roots, out=own[:channels])
        own[channels + 1 :] = shares.flatten(1) * roots
    return rows.flatten(1)


def _targets(grid: Tensor, mask: Tensor) -> Tensor:
    shares = functional.adaptive_avg_pool2d(
        mask.view(-1, *mask.shape[-2:]), grid.shape[1] * SUBDIVISION
    )
    return functional.pixel_unshuffle(shares, SUBDIVISION).to(grid.device)


def _patch_weights(targets: Tensor) -> Tensor:
    """Weigh up the patches in and beside a lesion, so that a small one counts like a large one."""
    shares = targets.mean(0, keepdim=True) * (len(targets) // _OUTPUTS)
    nearby = functional.max_pool2d(shares, 3, stride=1, padding=1)
    area = shares.mean().clamp(min=_LEAST_AREA)
    return 1 + (_LESION_WEIGHT * shares + _BORDER_WEIGHT * nearby) / area


def peak_moments(peaks: Sequence[float]) -> np.ndarray:
    """Return the count, sum and sum of squares of the logarithms of some maps' peaks."""
    logs = np.log(np.clip(peaks, _LEAST_PEAK, None))
    return np.array([(logs**power).sum() for power in range(3)], float)


def outline_cut(moments: np.ndarray) -> Arrays:
    """Return the peak that few healthy images reach; nothing if too few such images are known.

    Their peaks are close to log-normal, so a new one follows Student's law.
    """
    count, total, squares = moments
    if (count := round(count)) < _FEWEST_HEALTHY:
        return {}
    deviation = np.sqrt(max(squares - total**2 / count, 0) / (count - 1) * (1 + 1 / count))
    cut = np.exp(total / count + stdtrit(count - 1, 1 - FALSE_OUTLINES) * deviation)
    return {OUTLINE_CUT: np.array(cut, np.float32)}


class LesionRidge:
    """One branch's regression, from its products."""

    def __init__(self, products: np.ndarray, ridge: float, labels: int = 1) -> None:
        self._moments = moments = Moments.of(products, labels * _OUTPUTS)
        variances = np.diag(moments.covariance)
        penalties = ridge * (variances + VARIANCE_FLOOR * variances.mean())
        # Unlike principal axes, this root moves little with the data, and so does the noise.
        self._root = cholesky(moments.covariance + np.diag(penalties), lower=True)
        self.weights = self._solve(moments.with_targets)

    def _solve(self, with_targets: np.ndarray) -> np.ndarray:
        return cho_solve((self._root, True), with_targets)

    def head(self, path: str, noise: np.ndarray | float = 0) -> Arrays:
        head = self._moments.head(self.weights + noise)
        fitted = zip(LESION_HEAD, (head[:-1].T, head[-1]), strict=True)
        return {f"{path}.{name}": values.astype(np.float32, order="C") for name, values in fitted}

    def gradient(self, grid: Tensor, mask: Tensor) -> np.ndarray:
        """Return how one image pulls at the weights, as (channels, outputs)."""
        moments, targets = self._moments, _targets(grid, mask)
        shares = _patch_weights(targets).flatten() / (targets[0].numel() * moments.weight)
        # All in PyTorch, whose threads would otherwise wait for those of numpy at each step.
        means, target_means, weights = (
            grid.new_tensor(one)
            for one in (moments.input_means, moments.target_means, self.weights)
        )
        inputs = grid.flatten(1) - means[:, None]
        errors = targets.flatten(1) - target_means[:, None] - weights.T @ inputs
        return (errors * shares @ inputs.T).T.cpu().numpy()

    def steps(self, gradients: np.ndarray) -> np.ndarray:
        """Return how each image moves the weights, from a stack of gradients."""
        return np.stack(np.hsplit(self._solve(np.hstack(list(gradients))), len(gradients)))

    def noise(
        self, gradients: np.ndarray, groups: np.ndarray, masks: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw noise for the weights, to hide images with gradients like these."""
        root = self._root
        whitened = solve_triangular(root, np.hstack(list(gradients)), lower=True)
        pulls = np.stack(np.hsplit(whitened, len(gradients)))
        products = np.tensordot(pulls, pulls, ([1, 2], [1, 2]))
        lengths = np.diag(products).clip(1e-300)
        along = (products * (groups[:, None] == groups)).sum(axis=1)  # With all of its group.
        others = along.mean() * masks / min(_ENOUGH_MASKS, len(root))
        unhidden = (np.mean(along**2 / lengths) - others) / lengths.mean()
        # The outputs of a patch move together, so most noise goes to what they share.
        variances, axes = np.linalg.eigh(np.einsum("ico,icp->op", pulls, pulls) / len(pulls))
        deviations = np.sqrt(variances.clip(0))
        mixing = axes * np.sqrt(deviations * deviations.sum() * max(unhidden, 0)) @ axes.T
        drawn = rng.normal(size=self.weights.shape) @ mixing / _SEPARATION
        return solve_triangular(root, drawn, trans="T", lower=True)


def solve_lesion_heads(total: Arrays, labels: int = 1) -> Arrays:
    """Solve the sum of `lesion_products`, or one site's part; none if no mask marks a lesion."""
    heads: Arrays = {}
    for path in sorted(total.keys() - {MASKS}) if marks_a_lesion(total, labels) else ():
        heads |= LesionRidge(total[path], lesion_ridge(float(total[MASKS])), labels).head(path)
    return heads


def noisy_lesion_heads(
    channels: Mapping[str, int],
    products: Arrays,
    sample: Sequence[Example],
    groups: np.ndarray,
    secret: str,
    labels: int = 1,
) -> Arrays:
    """Solve a site's products, with noise that is sized on a sample of its images."""
    heads, masks = Arrays(), int(products[MASKS])
    for branch, (path, width) in enumerate(
        channels.items() if marks_a_lesion(products, labels) else ()
    ):
        ridge = LesionRidge(products[path], ridge_under_noise(masks, width), labels)
        gradients = np.stack([ridge.gradient(patches[branch], mask) for patches, mask in sample])
        heads |= ridge.head(path, ridge.noise(gradients, groups, masks, generator(secret, path)))
    return heads


def marks_a_lesion(products: Arrays, labels: int = 1) -> bool:
    paths = products.keys() - {MASKS} if products[MASKS] else ()
    return bool(paths) and all(
        Moments.of(products[p], labels * _OUTPUTS).with_targets.any() for p in paths
    )
