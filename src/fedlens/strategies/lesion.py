"""The lesion head: a ridge regression from each patch's tokens to its share of lesion.

One `sum` fits it: of Gram matrices, which gives the centralized head whoever holds which mask, or
of the sites' own heads.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor
from torch.nn import functional

from fedlens.models.checkpoint import LESION_HEAD, OUTLINE_CUT, Arrays
from fedlens.models.readout import SUBDIVISION
from fedlens.strategies.protocol import Sites, Task
from fedlens.strategies.ridge import Moments, packed, packed_size
from fedlens.strategies.standardize import VARIANCE_FLOOR

MASKS = "masks"
# Raise this when a change here, or in how masks are read, changes a site's products.
PRODUCTS_VERSION = 2
_OUTPUTS = SUBDIVISION**2
_BAND = 240
FALSE_OUTLINES = 0.1
"""The share of the training images with an empty mask that may get an outline.

The head has seen them, so new images get a few more.
"""
_LESION_WEIGHT, _BORDER_WEIGHT, _LEAST_AREA = 0.1, 0.2, 0.005
_FEWEST_HEALTHY, _LEAST_PEAK = 5, 0.02


def lesion_ridge(masks: float) -> float:
    """As a multiple of each channel's variance. A few masks need a strong one."""
    return 0.1 + 5 / masks


def product_sizes(channels: Mapping[str, int]) -> dict[str, int]:
    return {path: packed_size(width, _OUTPUTS) for path, width in channels.items()}


def lesion_products(
    channels: Mapping[str, int], examples: Iterable[tuple[Sequence[Tensor], Tensor]], views: int
) -> Arrays:
    """A site's part of the sum. An example is each branch's patches, and their mask."""
    sizes = {path: width + 1 + _OUTPUTS for path, width in channels.items()}
    totals = {path: torch.zeros(size, size, dtype=torch.float64) for path, size in sizes.items()}
    count = 0
    for patches, mask in examples:
        count += 1
        for total, grid in zip(totals.values(), patches, strict=True):
            shares = functional.adaptive_avg_pool2d(mask[None], grid.shape[1] * SUBDIVISION)
            targets = functional.pixel_unshuffle(shares, SUBDIVISION).to(grid.device)
            rows = torch.cat([grid, torch.ones_like(grid[:1]), targets]).flatten(1)
            rows *= (_patch_weights(targets).flatten() / (views * rows.shape[1])).sqrt()
            # Image by image, so that rounding does not depend on who holds it. And in bands, to
            # spare most of the lower triangle.
            for at in range(0, len(rows), _BAND):
                total[at : at + _BAND, at:] += (rows[at : at + _BAND] @ rows[at:].T).cpu()
    products = {path: packed(total.numpy()) for path, total in totals.items()}
    return products | {MASKS: np.array(count // views)}


def _patch_weights(targets: Tensor) -> Tensor:
    """Weigh up the patches in and beside a lesion, so that a small one counts like a large one."""
    shares = targets.mean(0, keepdim=True)
    nearby = functional.max_pool2d(shares, 3, stride=1, padding=1)
    area = shares.mean().clamp(min=_LEAST_AREA)
    return 1 + (_LESION_WEIGHT * shares + _BORDER_WEIGHT * nearby) / area


def fit_lesion_heads(sites: Sites, channels: Mapping[str, int]) -> Arrays:
    """Each head's arrays; none if no site has a mask that marks a lesion."""
    expects = {path: (size,) for path, size in product_sizes(channels).items()}
    total = sites.sum(Task("lesion_products", expects={**expects, MASKS: ()}, fine=True)).arrays
    return solve_lesion_heads(total)


def weighted_lesion_heads(channels: Mapping[str, int], products: Arrays) -> Arrays:
    """Return a site's own heads times its number of masks; zeros if none marks a lesion."""
    heads = solve_lesion_heads(products)
    masks = products[MASKS] * bool(heads)
    shapes = _head_shapes(channels).items()
    return {key: heads.get(key, 0) * np.full(shape, masks, float) for key, shape in shapes} | {
        MASKS: np.array(masks)
    }


def average_lesion_heads(sites: Sites, channels: Mapping[str, int]) -> Arrays:
    """Average the sites' own heads by their masks; none if no mask marks a lesion."""
    shapes = _head_shapes(channels)
    total = sites.sum(Task("lesion_heads", expects={**shapes, MASKS: ()}, fine=True)).arrays
    return {key: (total[key] / total[MASKS]).astype(np.float32) for key in shapes if total[MASKS]}


def _head_shapes(channels: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    return {
        f"{path}.{name}": shape
        for path, width in channels.items()
        for name, shape in zip(LESION_HEAD, ((_OUTPUTS, width), (_OUTPUTS,)), strict=True)
    }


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


def fit_outline_cut(sites: Sites, heads: Arrays) -> Arrays:
    task = Task("healthy_peaks", heads, expects={"peaks": (3,)}, fine=True)
    return outline_cut(sites.sum(task).arrays["peaks"])


def solve_lesion_heads(total: Arrays) -> Arrays:
    """From the sum of `lesion_products`, or from one site's part of it."""
    heads: Arrays = {}
    for path in sorted(total.keys() - {MASKS}) if total[MASKS] else ():
        moments = Moments.of(total[path], _OUTPUTS)
        if not moments.with_targets.any():
            return {}
        variances = np.diag(moments.covariance)
        penalties = lesion_ridge(float(total[MASKS])) * (
            variances + VARIANCE_FLOOR * variances.mean()
        )
        covariance = np.tril(moments.covariance) + np.tril(moments.covariance, -1).T
        weights = np.linalg.solve(covariance + np.diag(penalties), moments.with_targets)
        fitted = (weights.T, moments.target_means - moments.input_means @ weights)
        for name, values in zip(LESION_HEAD, fitted, strict=True):
            heads[f"{path}.{name}"] = values.astype(np.float32, order="C")
    return heads
