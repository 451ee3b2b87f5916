"""How a drawn mask agrees with the true one, in an image or a volume."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree


def overlap(true: np.ndarray, drawn: np.ndarray, spacing: Sequence[float] | None) -> list[float]:
    """Return the `targets.masks.OVERLAP` of one label, but for its loss."""
    (box,) = ndimage.find_objects((true | drawn).astype(np.uint8)) or [(slice(1),) * true.ndim]
    true, drawn = true[box], drawn[box]
    sizes = [true.sum(), drawn.sum(), (true & drawn).sum()]
    distance = hausdorff_95(true, drawn, spacing) if sizes[0] and sizes[1] else 0
    (lesions, missed), (_, false) = _untouched(true, drawn), _untouched(drawn, true)
    return [*sizes, distance, spacing is not None, lesions, missed, false]


def hausdorff_95(first: np.ndarray, second: np.ndarray, spacing: Sequence[float] | None) -> float:
    """Return the larger of the two directions' 95th percentiles of the distance between edges."""
    edges = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) for mask in (first, second)]
    one, other = (points * np.array(spacing or 1.0) for points in edges)
    pairs = ((one, other), (other, one))
    return float(max(np.percentile(KDTree(to).query(start)[0], 95) for start, to in pairs))


def _untouched(mask: np.ndarray, other: np.ndarray) -> tuple[int, int]:
    """Count a mask's connected regions, and those that share no pixel with the other."""
    regions, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return count, count - len(np.unique(regions[mask & other]))
