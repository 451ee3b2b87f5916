"""Reading one mask, loose or in a zip file: which of its pixels are lesion."""

import zipfile
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedlens.data.images.decode import read_header, read_values, upright
from fedlens.data.images.formats import MAX_PIXELS, UnusableImage
from fedlens.errors import DataError
from fedlens.storage.files import archive_of

_MOST_BYTES = 4 * MAX_PIXELS
# Values up to this number regions, and are no shades.
HIGHEST_NUMBER = 31
_LEAST_FLAT = 0.9


class Mask(NamedTuple):
    path: Path
    marked: np.ndarray
    light_ground: bool
    """Whether the lesion is drawn on a lighter ground, such as white."""
    values: np.ndarray
    """What it is drawn in, as (height, width, channels)."""

    @property
    def marks_border(self) -> bool:
        """Whether it marks most of its border, as one whose ground was mistaken would."""
        return bool(_border(self.marked).mean() > 0.5)

    @property
    def is_numbered(self) -> bool:
        """Whether its values are the numbers of labels, and no shades or colours."""
        is_low = self.values.max() <= HIGHEST_NUMBER
        return bool(is_low and np.array_equal(self.values, self.values.round()))

    def is_sideways(self, width: int, height: int) -> bool:
        """Tell whether it has the proportions of its image turned by a quarter."""
        aspect, other = np.log(self.marked.shape[1] / self.marked.shape[0]), np.log(width / height)
        return bool(abs(aspect + other) < 0.02 < abs(other))


def read_mask(path: Path, frame: int | str | None) -> Mask:
    """Read a mask. All that differs from its ground is lesion, whatever its label or colour."""
    try:
        values = read_values(path, frame, None if path.is_file() else content_of(path))
    except UnusableImage as error:
        raise DataError(f"The mask {path} is no image that can be used: {error}.") from error
    values = _paint(stored := np.nan_to_num(values).astype(np.float32))
    ground = _light_ground(values)
    if ground is not None:
        return Mask(path, _marked(_largest_channel(np.abs(values - ground))), True, values)
    levels = _largest_channel(values)
    lowest = levels.min() if np.ptp(levels) else 0
    marked = _marked(levels - lowest)
    if values.shape[2] == 1 < stored.shape[2] and marked.any():  # Paint on a transparent layer.
        colours = stored[..., :3] * marked[..., None]
        values = colours if np.ptp(colours[marked], axis=0).any() else values
    return Mask(path, marked, False, values)


def is_label_map(levels: np.ndarray) -> bool:
    """Tell whether all but the commonest of these 8-bit levels fill flat regions."""
    others = levels != np.bincount(levels.ravel()).argmax()
    return bool(others.any() and in_flat_block(levels)[others].mean() >= _LEAST_FLAT)


def laid_over(mask: Mask, width: int, height: int, image: Path) -> np.ndarray:
    """Stretch a mask to its image."""
    return stretched_to(turned_as(mask, width, height, image).marked, width, height)


def stretched_to(labels: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(labels).resize((width, height), Image.Resampling.NEAREST))


def turned_as(mask: Mask, width: int, height: int, image: Path) -> Mask:
    """Turn a mask with its photo, if it was drawn on the stored pixels."""
    if not mask.is_sideways(width, height):
        return mask
    try:
        orientation = read_header(image, "middle").orientation
    except UnusableImage as error:
        raise DataError(f"Cannot use the image {image}: {error}.") from error
    if orientation < 5:
        raise DataError(
            f"The mask {mask.path} is turned by a quarter against its image, and nothing says "
            "which way. Rotate the mask to fit."
        )
    marked, values = (upright(one, orientation) for one in (mask.marked, mask.values))
    return mask._replace(marked=marked, values=values)


def _largest_channel(values: np.ndarray) -> np.ndarray:
    return np.maximum.reduce(list(np.moveaxis(values, 2, 0)))  # Far faster than max(axis=2).


def _paint(values: np.ndarray) -> np.ndarray:
    """Drop the alpha channel, or keep it alone if the mask is painted on a transparent layer."""
    if values.shape[2] < 4:
        return values
    colours, alpha = values[..., :3], values[..., 3:]
    seen = colours * (alpha / (alpha.max() or 1))
    levels = _largest_channel(seen)
    has_own_ground = levels.any() and ((levels == 0) & (alpha[..., 0] > 0)).mean() > 0.5
    return seen if has_own_ground or alpha.min() > alpha.max() / 2 else alpha


def _light_ground(values: np.ndarray) -> np.ndarray | None:
    """Find the colour of most of the border, if that is the ground and is not the darkest."""
    ground, levels = np.median(_border(values), axis=0), _largest_channel(values)
    tolerance = np.ptp(levels) / 8 if levels.max() > HIGHEST_NUMBER else 0
    # Pure red is as bright as white in its own channel.
    is_colour_on_white = ground.min() > 127 and values.min() < ground.min() / 2
    if ground.max() <= levels.min() + tolerance and not is_colour_on_white:
        return None
    if levels.min() > 0:
        return ground
    # A large lesion on black can hold the border too. What it leaves lies at the border.
    dark = levels < ground.max() / 2
    is_inside = (
        not dark[[0, 0, -1, -1], [0, -1, 0, -1]].any()
        and dark.mean() > 2 / 3 * _border(dark).mean()
    )
    return ground if is_inside else None


def _border(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _marked(levels: np.ndarray) -> np.ndarray:
    """Tell labels, which fill flat regions, from the traces of smoothing and compression."""
    highest = levels.max()
    low = (levels > 0) & (levels <= highest / 2)
    if not low.any() or (highest <= HIGHEST_NUMBER and np.array_equal(levels, levels.round())):
        return levels > 0
    flat, faint = in_flat_block(levels), low & (levels <= highest / 8)
    if faint.any() and flat[faint].mean() >= _LEAST_FLAT:
        return levels > 0
    # Cut halfway up to the lowest label.
    dim = low & ~faint
    used, which, counts = np.unique(levels[dim], return_inverse=True, return_counts=True)
    is_label = np.bincount(which, flat[dim], len(used)) > counts / 2
    return levels > used[is_label].min(initial=highest) / 2


def in_flat_block(levels: np.ndarray) -> np.ndarray:
    """Find the pixels that belong to a block of 3 by 3 equal ones."""
    from scipy import ndimage  # Slow to import.

    centres = ndimage.maximum_filter(levels, 3) == ndimage.minimum_filter(levels, 3)
    return ndimage.maximum_filter(centres, 3)


def zip_members(archive: Path) -> list[Path]:
    """List a zip file's members, as paths that lead through it."""
    try:
        names = _opened(archive, archive.stat().st_mtime_ns).namelist()
    except (OSError, zipfile.BadZipFile) as error:
        raise DataError(
            f"Cannot open {archive} ({error}). Replace it, or set the site's masks to none."
        ) from error
    return [archive / name.lstrip("/") for name in sorted(names) if not name.endswith("/")]


def content_of(path: Path) -> bytes:
    """Read the bytes of a mask, loose or in a zip file."""
    try:
        if not (archive := archive_of(path)):
            return path.read_bytes()
        opened = _opened(archive, archive.stat().st_mtime_ns)
        member = opened.getinfo(path.relative_to(archive).as_posix())
        if member.file_size <= _MOST_BYTES:
            with opened.open(member) as file:
                return file.read(member.file_size)
    except Exception as error:  # Each kind of compression fails in its own way.
        raise DataError(
            f"The mask {path} is missing or cannot be read. Put it back, or set the site's masks "
            "to none."
        ) from error
    raise DataError(
        f"The mask {path} unpacks to more than the limit of {_MOST_BYTES // 10**6} MB. Reduce it, "
        "or remove it from the zip file."
    )


@lru_cache(4)
def _opened(archive: Path, changed_at: int) -> zipfile.ZipFile:
    """Open a zip file once: listing a large one takes far longer than reading one mask."""
    return zipfile.ZipFile(archive)
