"""An image's lesion masks in the frame that the model sees, and crops around them.

A crop is the text "left top right bottom", as shares of the image.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from PIL import Image

from fedlens.data.images.decode import fit_square, load_image
from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings

Box = tuple[float, float, float, float]


def crop_around(boxes: Iterable[Box | None], margin: float) -> str | None:
    """The box around all of an image's masks, widened; None if they mark nothing."""
    corners = np.array([box for box in boxes if box])
    if not len(corners):
        return None
    low, high = corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)
    border = margin * (high - low)
    return " ".join(f"{edge:.6f}" for edge in np.append(low - border, high + border).clip(0, 1))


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


def lesion_mask(row: pd.Series, settings: ImageSettings) -> np.ndarray | None:
    """All masks of a manifest's row together; None if they mark nothing there."""
    if pd.isna(row["masks"]):
        return None
    marked = np.zeros((row["height"], row["width"]), bool)
    for path in row["masks"].split("|"):
        grey = Image.fromarray(load_image(path, settings.frame)).convert("L")
        levels = np.asarray(grey.resize(marked.shape[::-1], Image.Resampling.NEAREST))
        marked |= levels > levels.max() / 2
    pixels = np.repeat(marked[..., None] * np.uint8(255), 3, axis=2)
    crop = "" if pd.isna(row["crop"]) else row["crop"]
    mask = fit_square(apply_crop(pixels, crop), settings)[..., 0] > 127
    return mask if mask.any() else None
