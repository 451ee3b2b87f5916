"""What a scanner draws on all of its images: captions, rulers and grids."""

from collections.abc import Sequence

import cv2
import numpy as np

FEWEST_IMAGES, MOST_IMAGES = 5, 32
_LEAST_SHARE = 0.3
_LEAST_CONTRAST = 20
_LEAST_CLEAR = 0.15
_BESIDE = np.ones((3, 3), np.uint8)


def find_overlay(sketches: Sequence[np.ndarray]) -> np.ndarray:
    """The pixels that stand out from their surroundings in many of these, which have one size."""
    counts = [
        np.sum([cv2.morphologyEx(x, kind, np.ones((7, 7))) > _LEAST_CONTRAST for x in sketches], 0)
        for kind in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
    ]
    # Speckle stands out everywhere at times, so a place must do so far more often than is usual.
    least = max(FEWEST_IMAGES, _LEAST_SHARE * len(sketches))
    shared = [count >= max(least, min(4 * np.median(count) + 4, len(sketches))) for count in counts]
    return cv2.dilate(np.logical_or(*shared).astype(np.uint8), _BESIDE)


def without(sketch: np.ndarray, overlay: np.ndarray) -> np.ndarray:
    """Filled in from the pixels around."""
    keep = (overlay == 0).astype(np.float32)
    around, weight = (cv2.GaussianBlur(x, (0, 0), 1.5) for x in (sketch * keep, keep))
    return np.where(overlay, (around / weight.clip(1e-6)).round(), sketch).astype(np.uint8)


def clear_of(overlay: np.ndarray) -> np.ndarray:
    """1 where it has no bearing. If it covers all, it is a picture that has many copies."""
    clear = 1 - cv2.dilate(overlay, _BESIDE, iterations=3)
    return clear if clear.mean() > _LEAST_CLEAR else np.ones_like(clear)
