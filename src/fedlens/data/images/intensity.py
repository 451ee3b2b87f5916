"""The window: which stored values of an image with more than 8 bits become black and white."""

import numpy as np

Window = tuple[float, float]

_BIT_DEPTHS = (8, 10, 12, 14, 16)
# Hot pixels, specks and burnt-in marks, at either end. They must not set an image's brightness.
_OUTLIER_SHARE = 0.002
_MOST_SAMPLED = 2**20
# A PNG holds no sign, so CT is saved as Hounsfield units plus this.
_CT_OFFSET = 2**15
_CT_STORED = (-4096, 4096)
CT_WINDOW = (-1024, 1023)
"""In Hounsfield units: from air to dense bone."""
_LEAST_SHARE_OF_DEPTH = 1 / 8


def own_window(values: np.ndarray) -> Window:
    """Choose the window of an image whose file states none.

    16-bit files often hold 12-bit data, so unsigned values span the bit depth in use.
    """
    low, high = _bulk(values)
    if values.dtype.kind == "f" or values.min() < 0 or high >= 2**16:
        return value_range(values)
    if _CT_STORED[0] <= low - _CT_OFFSET < high - _CT_OFFSET < _CT_STORED[1]:
        return CT_WINDOW[0] + _CT_OFFSET, CT_WINDOW[1] + _CT_OFFSET
    top = next(2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits)
    has_offset = top > 255 and 0 < high - low < _LEAST_SHARE_OF_DEPTH * top
    return value_range(values) if has_offset else (0, top)


def value_range(values: np.ndarray) -> Window:
    """Find the lowest and highest finite value, without a few that lie far from all others."""
    low, high = _bulk(values)
    reach = (high - low) / 4
    kept = values[(values >= low - reach) & (values <= high + reach)]
    return (float(kept.min()), float(kept.max())) if kept.size else (0, 0)


def windowed(values: np.ndarray, window: Window) -> np.ndarray:
    """Map the window onto 0 to 1. A value that is not a number stays so."""
    low, high = window
    return ((values.astype(np.float32) - low) / ((high - low) or 1)).clip(0, 1)


def to_8_bits(shares: np.ndarray) -> np.ndarray:
    """Round shares of white to grey levels. A value that is not a number is black."""
    return (np.nan_to_num(shares).clip(0, 1) * 255).round().astype(np.uint8)


def _bulk(values: np.ndarray) -> Window:
    """Find the range of nearly all finite values, or of all if nearly all are equal."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 0
    sample = finite[:: 1 + finite.size // _MOST_SAMPLED]
    ranks = [outliers := int(_OUTLIER_SHARE * sample.size), -1 - outliers]
    low, high = np.partition(sample, ranks)[ranks].tolist()
    return (low, high) if low < high else (float(finite.min()), float(finite.max()))
