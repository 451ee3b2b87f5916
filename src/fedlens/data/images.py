"""Decoding an image as a viewer shows it, and fitting it to the model's square."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp", ".avif"}
)
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "AVIF")


def load_image(path: str | os.PathLike[str]) -> np.ndarray:
    """The image as uint8 (height, width, 3), upright."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            return np.array(_to_rgb(ImageOps.exif_transpose(file)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(
            f"Cannot read the image {Path(path)}: {error}. Replace or remove the file."
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip deep images at 255, which turns most of them white.
        values = np.asarray(image, dtype=np.float32)
        scaled = (values - values.min()) / (np.ptp(values) or 1) * 255
        image = Image.fromarray(scaled.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


def fit_square(pixels: np.ndarray, settings: ImageSettings) -> np.ndarray:
    image, size = Image.fromarray(pixels), (settings.size, settings.size)
    method = Image.Resampling.BILINEAR
    if settings.fit == "crop":
        return np.array(ImageOps.fit(image, size, method))
    if settings.fit == "pad":
        scale = settings.size / max(image.size)
        width, height = (max(1, round(side * scale)) for side in image.size)
        square = Image.new("RGB", size)
        corner = ((settings.size - width) // 2, (settings.size - height) // 2)
        square.paste(image.resize((width, height), method), corner)
        return np.array(square)
    return np.array(image.resize(size, method))
