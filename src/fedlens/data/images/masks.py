"""An image's lesion masks, in its own pixels or in the frame that the model sees, and crops.

A crop is the text "left top right bottom", as shares of the image. A manifest's `masks` has, with
bars between them, files, paths through a zip file, and "box" or "ellipse" before such text.
"""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from fedlens.data.images.decode import decode, fit_square, load_image, to_rgb
from fedlens.data.images.formats import UnusableImage
from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings
from fedlens.storage.files import archive_of

Box = tuple[float, float, float, float]

SHAPE = re.compile(r"(box|ellipse)((?: -?\d+(?:\.\d+)?){4})")
_MOST_LABELS = 8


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


def shape_text(kind: str, box: Box) -> str:
    return " ".join([kind, *(f"{edge:.6f}" for edge in box)])


def with_usable_masks(rows: pd.DataFrame, min_count: int, most: int | None = None) -> pd.DataFrame:
    """Up to `most` rows with a mask; none, if they cover fewer groups than a site's minimum."""
    masked = rows.dropna(subset="masks")
    if most:
        masked = masked.sort_values("digest").head(most)
    return masked if masked["group"].nunique() >= min_count else masked[:0]


def own_mask(row: pd.Series, frame: int | str | None) -> np.ndarray:
    """All masks of a manifest's row together, in the image's own pixels."""
    return _union(row["masks"].split("|"), row["width"], row["height"], frame)


def marked_box(entry: str, width: int, height: int, frame: int | str | None) -> Box | None:
    box = Image.fromarray(_union([entry], width, height, frame)).getbbox()
    return box and (box[0] / width, box[1] / height, box[2] / width, box[3] / height)


def fitted_mask(row: pd.Series, settings: ImageSettings) -> np.ndarray:
    """Each pixel's share of lesion, after the crop and the fit that its image gets."""
    pixels = own_mask(row, settings.frame) * np.uint8(255)
    cropped = apply_crop(pixels, "" if pd.isna(row["crop"]) else row["crop"])
    return np.atleast_3d(fit_square(cropped, settings))[..., 0] / np.float32(255)


def lesion_mask(row: pd.Series, settings: ImageSettings) -> np.ndarray | None:
    """In the frame that the model sees; None if nothing is marked there."""
    if pd.isna(row["masks"]):
        return None
    mask = fitted_mask(row, settings) > 0.5
    return mask if mask.any() else None


def masks_digest(rows: pd.DataFrame) -> str:
    """Changes with what these rows' masks hold, and not with where they lie."""
    digest = hashlib.sha256()
    for row in rows.dropna(subset="masks").sort_values("digest", kind="stable").itertuples():
        for entry in row.masks.split("|"):
            digest.update(row.digest.encode())
            digest.update(entry.encode() if SHAPE.fullmatch(entry) else _content(Path(entry)))
    return digest.hexdigest()[:32]


def looks_like_mask(path: Path, if_blank: bool = True) -> bool | None:
    """Whether it has a few flat levels, give or take its edges. None if it cannot be read."""
    try:
        image = decode(path, "middle").image
    except UnusableImage:
        return None
    counts = np.array(image.convert("L").histogram())
    if len(used := np.flatnonzero(counts)) == 1:
        return if_blank
    high = used[-1]
    if (marked := counts[high // 8 + 1 :].sum()) == counts.sum():  # Overexposed, with no ground.
        return False

    def is_edge(pixels: int, share: float) -> bool:
        return bool(pixels <= min(share * counts.sum(), marked / 2))

    beyond_labels = np.sort(counts)[:-_MOST_LABELS].sum()
    half_marked = counts[high // 8 + 1 : high - high // 8].sum()
    return is_edge(beyond_labels, 0.02) or (bool(high > 127) and is_edge(half_marked, 0.05))


def zip_members(archive: Path) -> list[Path]:
    """As paths that lead through it."""
    try:
        names = _opened(archive, archive.stat().st_mtime_ns).namelist()
    except (OSError, zipfile.BadZipFile) as error:
        raise DataError(
            f"Cannot open {archive} ({error}). Replace it, or set the site's masks to none."
        ) from error
    return [archive / name.lstrip("/") for name in sorted(names) if not name.endswith("/")]


def _union(entries: list[str], width: int, height: int, frame: int | str | None) -> np.ndarray:
    marked = np.zeros((height, width), bool)
    for entry in entries:
        if shape := SHAPE.fullmatch(entry):
            marked |= _drawn(shape[1], np.array(shape[2].split(), float), width, height)
        else:
            mask = Image.fromarray(_marked(Path(entry), frame))
            marked |= np.asarray(mask.resize((width, height), Image.Resampling.NEAREST))
    return marked


def _drawn(kind: str, edges: np.ndarray, width: int, height: int) -> np.ndarray:
    centre, reach = (edges[:2] + edges[2:]) / 2, ((edges[2:] - edges[:2]) / 2).clip(1e-9)
    x, y = (
        np.abs((np.arange(side) + 0.5) / side - centre[axis]) / reach[axis]
        for axis, side in enumerate((width, height))
    )
    return (np.maximum if kind == "box" else np.hypot)(x, y[:, None]) <= 1


def _marked(path: Path, frame: int | str | None) -> np.ndarray:
    """Any colour marks a lesion. The colour itself may tell the class, and is dropped."""
    try:
        if path.is_file():
            pixels = load_image(path, frame)
        else:
            with Image.open(io.BytesIO(_content(path))) as file:
                pixels = np.asarray(to_rgb(ImageOps.exif_transpose(file)))
    except OSError as error:
        raise DataError(
            f"The mask {path} is no image, or damaged. Replace or remove it."
        ) from error
    levels = np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
    used = np.flatnonzero(np.bincount(levels.ravel()))
    # A few levels are labels, as 0, 1 and 2. Many come from smoothing or compression.
    return levels > (used[0] if 1 < len(used) <= _MOST_LABELS else used[-1] / 2)


def _content(path: Path) -> bytes:
    try:
        if archive := archive_of(path):
            opened = _opened(archive, archive.stat().st_mtime_ns)
            return opened.read(path.relative_to(archive).as_posix())
        return path.read_bytes()
    except (OSError, KeyError, RuntimeError, zipfile.BadZipFile) as error:
        raise DataError(
            f"The mask {path} is missing or cannot be read. Put it back, or set the site's masks "
            "to none."
        ) from error


@lru_cache(4)
def _opened(archive: Path, changed_at: int) -> zipfile.ZipFile:
    """Listing a large archive takes far longer than reading one mask."""
    return zipfile.ZipFile(archive)
