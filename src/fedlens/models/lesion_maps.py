"""From a head's estimates on the patches to a map over the model's square, from 0 to 1."""

from functools import cache

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

OUTLINE = 0.5
"""The level of a map at which the lesion's outline is drawn."""
_SMOOTHING = 0.7
# A map is stretched to its own peak, but a faint one no further than this.
_LEAST_PEAK = 0.4
SECOND_LESION = 0.8
"""The share of the highest peak that another region needs for an outline."""


def stretched(shares: Tensor, cut: Tensor) -> Tensor:
    """Scale maps to their sum's peak or, if that is below the cut, to well under the outline."""
    peak = shares.sum(1, keepdim=True).amax((2, 3), keepdim=True)
    return shares / (peak.clamp(min=_LEAST_PEAK) + 2 * cut * (peak < cut).float())


@cache
def enlargement(side: int, size: int) -> Tensor:
    """Return (size, side): it smooths one axis of a map and stretches it. Exports use it too."""
    smooth = ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), _SMOOTHING, mode="nearest")
    return functional.interpolate(torch.from_numpy(smooth)[None], size, mode="linear")[
        0
    ].T.contiguous()


def without_weak_regions(maps: np.ndarray) -> np.ndarray:
    """Lower the weak regions of one image's (labels, size, size) to just under the outline."""
    shares = maps.sum(axis=0)
    regions = ndimage.label(shares > OUTLINE)[0]
    is_strong = np.isin(regions, regions[shares >= SECOND_LESION * shares.max()])
    ceiling = 0.99 * OUTLINE
    return np.where(is_strong, maps, maps * (ceiling / shares.clip(min=ceiling)))


def labels_of(maps: np.ndarray) -> np.ndarray:
    """Number each pixel within the outline by its likeliest label, from 1, and the rest 0."""
    return ((maps.argmax(axis=0) + 1) * (maps.sum(axis=0) > OUTLINE)).astype(np.uint8)
