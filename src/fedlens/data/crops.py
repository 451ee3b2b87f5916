"""Cropping to a lesion. A crop is the text "left top right bottom", as shares of the image."""

from collections.abc import Iterable

import numpy as np

from fedlens.errors import DataError

Box = tuple[float, float, float, float]


def crop_around(boxes: Iterable[Box | None], margin: float) -> str | None:
    """The box around all of an image's masks, widened; None if they mark nothing."""
    corners = np.array([box for box in boxes if box])
    if not len(corners):
        return None
    low, high = corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)
    spare = margin * (high - low)
    return " ".join(f"{edge:.6f}" for edge in np.append(low - spare, high + spare).clip(0, 1))


def apply_crop(pixels: np.ndarray, crop: str) -> np.ndarray:
    if not crop:
        return pixels
    height, width = pixels.shape[:2]
    try:
        edges = np.array(crop.split(), dtype=float) * (width, height, width, height)
    except ValueError as error:
        raise DataError(
            f"The crop '{crop}' is not four numbers. Correct it in the manifest, or clear it."
        ) from error
    left, top = edges[:2].round().astype(int).clip(0, (width - 1, height - 1))
    right, bottom = edges[2:].round().astype(int)
    return pixels[top : max(bottom, top + 1), left : max(right, left + 1)]
