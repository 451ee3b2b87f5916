"""An image's lesion masks, in its own pixels or in the frame that the model sees, and crops.

A crop is the text "left top right bottom", as shares of the image. A manifest's `masks` has, with
bars between them, files, paths through a zip file, and "box" or "ellipse" before such text.
"""

import hashlib
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fedlens.data.images.decode import decode, fit_square
from fedlens.data.images.formats import UnusableImage, is_volume
from fedlens.data.images.mask_files import content_of, is_label_map, laid_over, read_mask
from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings

Box = tuple[float, float, float, float]

SHAPE = re.compile(r"(box|ellipse)((?: -?\d+(?:\.\d+)?){4})")
_MOST_LABELS, _MOST_LEVELS_OF_A_VOLUME = 8, 128
_LEAST_CONTRAST = 32
_MASKS_REMEMBERED = 16_384


def crop_around(boxes: Iterable[Box | None], margin: float) -> str | None:
    """Return the box around all of an image's masks, widened; None if they mark nothing."""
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
    """Return all masks of a manifest's row together, in the image's own pixels."""
    return _union(row["masks"].split("|"), row["width"], row["height"], frame, Path(row["path"]))


def marked_box(
    entry: str, width: int, height: int, frame: int | str | None, image: Path
) -> Box | None:
    """Find the box around what one mask of `image` marks."""
    box = Image.fromarray(_union([entry], width, height, frame, image)).getbbox()
    return box and (box[0] / width, box[1] / height, box[2] / width, box[3] / height)


def fitted_mask(row: Any, settings: ImageSettings) -> np.ndarray:
    """Return each pixel's share of lesion, after the crop and the fit that its image gets."""
    levels = np.frombuffer(zlib.decompress(_remembered(row, settings)[1]), np.uint8)
    return levels.reshape(settings.size, settings.size) / np.float32(255)


def marks_nothing(row: Any, settings: ImageSettings) -> bool:
    return _remembered(row, settings)[0]


def _remembered(row: Any, settings: ImageSettings) -> tuple[bool, bytes]:
    """Decode a row's masks once for all the folds and baselines of a study."""
    content = hashlib.sha256(b"".join(_contents(row.masks))).digest()
    crop = "" if pd.isna(row.crop) else row.crop
    return _fitted(row.masks, content, row.width, row.height, row.path, crop, settings)


@lru_cache(maxsize=_MASKS_REMEMBERED)
def _fitted(
    masks: str, content: bytes, width: int, height: int, image: str, crop: str, to: ImageSettings
) -> tuple[bool, bytes]:
    marked = _union(masks.split("|"), width, height, to.frame, Path(image))
    square = np.atleast_3d(fit_square(apply_crop(marked * np.uint8(255), crop), to))[..., 0]
    return not marked.any(), zlib.compress(square.tobytes(), 1)


def _contents(masks: str) -> Iterator[bytes]:
    for entry in masks.split("|"):
        yield entry.encode() if SHAPE.fullmatch(entry) else content_of(Path(entry))


def lesion_mask(row: pd.Series, settings: ImageSettings) -> np.ndarray | None:
    """Return the mask in the frame that the model sees; None if nothing is marked there."""
    if pd.isna(row["masks"]):
        return None
    mask = fitted_mask(row, settings) > 0.5
    return mask if mask.any() else None


def masks_digest(rows: pd.DataFrame) -> str:
    """Changes with what these rows' masks hold, and not with where they lie."""
    digest = hashlib.sha256()
    for row in rows.dropna(subset="masks").sort_values("digest", kind="stable").itertuples():
        for content in _contents(row.masks):
            digest.update(row.digest.encode() + content)
    return digest.hexdigest()[:32]


def looks_like_mask(path: Path, if_blank: bool = True) -> bool | None:
    """Tell whether it has flat regions or few levels, but for edges. None if it is unreadable."""
    try:
        if is_volume(path):
            from fedlens.data.images.volumes import Volume  # Slow to import.

            levels = Volume(path).levels()
            return if_blank if levels == 1 else levels <= _MOST_LEVELS_OF_A_VOLUME
        image = decode(path, "middle").image.convert("L")
    except UnusableImage:
        return None
    counts = np.array(image.histogram())
    if len(used := np.flatnonzero(counts)) == 1:
        return if_blank
    if is_label_map(np.asarray(image)):
        return True
    if used[0] > used[-1] // 8:  # With no dark ground, the commonest level may be the ground.
        distances = np.abs(np.arange(len(counts)) - counts.argmax())
        used, counts = np.sort(distances[used]), np.bincount(distances, counts)
        if used[-1] < _LEAST_CONTRAST:  # Overexposed.
            return False
    high = used[-1]
    marked = counts[high // 8 + 1 :].sum()

    def is_edge(pixels: int, share: float) -> bool:
        return bool(pixels <= min(share * counts.sum(), marked / 2))

    beyond_labels = np.sort(counts)[:-_MOST_LABELS].sum()
    half_marked = counts[high // 8 + 1 : high - high // 8].sum()
    return is_edge(beyond_labels, 0.02) or (bool(high > 127) and is_edge(half_marked, 0.05))


def _union(
    entries: list[str], width: int, height: int, frame: int | str | None, image: Path
) -> np.ndarray:
    marked = np.zeros((height, width), bool)
    for entry in entries:
        if shape := SHAPE.fullmatch(entry):
            marked |= drawn_shape(shape[1], np.array(shape[2].split(), float), width, height)
        else:
            marked |= laid_over(read_mask(Path(entry), frame), width, height, image)
    return marked


def drawn_shape(kind: str, edges: np.ndarray, width: int, height: int) -> np.ndarray:
    centre, reach = (edges[:2] + edges[2:]) / 2, ((edges[2:] - edges[:2]) / 2).clip(1e-9)
    x, y = (
        np.abs((np.arange(side) + 0.5) / side - centre[axis]) / reach[axis]
        for axis, side in enumerate((width, height))
    )
    return (np.maximum if kind == "box" else np.hypot)(x, y[:, None]) <= 1
