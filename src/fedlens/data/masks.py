"""An image's lesion masks, in the frame that the model sees."""

import numpy as np
import pandas as pd
from PIL import Image

from fedlens.data.crops import apply_crop
from fedlens.data.images import fit_square, load_image
from fedlens.params.data import Image as ImageSettings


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
