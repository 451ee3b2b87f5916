"""Reading an image's masks as one map of labels, at the masks' own resolution."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedlens.data.images import formats
from fedlens.data.images.decode import naming, read_header
from fedlens.data.images.formats import UnusableImage, is_volume
from fedlens.data.images.mask_files import (
    Mask,
    content_of,
    in_flat_block,
    read_mask,
    stretched_to,
    turned_as,
)
from fedlens.data.images.masks import SHAPE, drawn_shape
from fedlens.errors import DataError

MOST_LABELS = 64
NEAR = 24
"""In a mask that was smoothed or compressed, values this close are one label."""

Value = tuple[int, ...]
"""A number or a colour. It is empty for a region that has none of its own, such as a box."""
_DIGITS = 256 ** np.arange(3)
_FEW_VALUES = 16
# What a label must fill, of all that is marked, to be told from shades.
_LEAST_SHARE, _FEWEST_PIXELS = 0.03, 9


class LabelMap(NamedTuple):
    numbers: np.ndarray
    """(frames, height, width): 0 for the ground, and otherwise a place in `values`, from 1."""
    values: list[Value]
    is_exact: bool = True
    """False where the values were found among shades."""


def read_label_map(
    image: Path, entries: Sequence[str], size: tuple[int, int], frame: int | str | None
) -> LabelMap:
    """Join an image's masks. `entries` are as in a manifest, and `frame` picks one of a volume."""
    with naming(image):
        frames = read_header(image, None).frames
    wanted = range(frames) if frame is None else [formats.choose_frame(frames, frame)]
    layers = [layer for entry in entries for layer in _layers(entry, image, size, frames, wanted)]
    values = sorted({value for _, layer in layers for value in layer.values})
    if len(values) > MOST_LABELS:
        raise DataError(_too_many(entries[0]))
    height, width = layers[0][1].numbers.shape[1:]
    numbers = np.zeros((len(wanted), height, width), np.uint8)
    for first, (own, own_values, _) in layers:
        places = np.array([0, *(values.index(value) + 1 for value in own_values)], np.uint8)
        for number, labels in enumerate(own, first):
            labels = stretched_to(places[labels], width, height)
            np.copyto(numbers[number], labels, where=labels > 0)
    return LabelMap(numbers, values, all(layer.is_exact for _, layer in layers))


def entries_digest(entries: Sequence[str]) -> str:
    parts = (one.encode() if SHAPE.fullmatch(one) else content_of(Path(one)) for one in entries)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def spacing_of(image: Path, shape: Sequence[int]) -> list[float] | None:
    """Return the millimetres along each axis of a map over this image, if its file states them."""
    if is_volume(image):
        from fedlens.data.images.volumes import Volume  # Slow to import.

        return Volume(image).spacing[-len(shape) :]
    if len(shape) > 2 or not formats.is_dicom(formats.read_head(image)):
        return None
    from fedlens.data.images import dicom  # Slow to import.

    sides = dicom.size_in_millimetres(dicom.open_dicom(image))
    return sides and np.divide(sides, shape).tolist()


def _layers(
    entry: str, image: Path, size: tuple[int, int], frames: int, wanted: Sequence[int]
) -> Iterator[tuple[int, LabelMap]]:
    """Yield the maps of one entry, each with the place of its first frame."""
    path, shape = Path(entry), SHAPE.fullmatch(entry)
    try:
        if is_volume(path) != is_volume(image):
            raise UnusableImage("only one of it and its image is NIfTI; save both in one format")
        if is_volume(path):
            from fedlens.data.images.volumes import Volume  # Slow to import.

            yield 0, _of_volume(Volume(image).slices_of(Volume(path))[wanted], entry)
            return
        own = read_header(path, None).frames if path.is_file() else 1
        if own != frames and (len(wanted), own) != (1, 1):
            raise UnusableImage(
                f"it has {own} frame(s), and its image {frames}; give each frame a mask, or name "
                "the one that it is of in data.image.frame"
            )
    except UnusableImage as error:
        raise DataError(f"The mask {entry} cannot be used: {error}.") from error
    for place, frame in enumerate(wanted):
        if shape:
            marked = drawn_shape(shape[1], np.array(shape[2].split(), float), *size)
            yield place, LabelMap(marked[None].astype(np.uint8), [()])
        else:
            yield place, _of_picture(turned_as(read_mask(path, frame), *size, image))


def _of_volume(values: np.ndarray, entry: str) -> LabelMap:
    values = np.nan_to_num(values)
    used = np.unique(values)
    if np.abs(used - used.round()).max() > 0.01:  # Probabilities, or the traces of resampling.
        if used[-1] > 1.01:
            raise DataError(
                f"The mask {entry} has values between its labels. Resample it by nearest neighbour."
            )
        values = values > 0.5
    labels = [value for value in np.unique(np.rint(used)).astype(int).tolist() if value]
    if len(labels) > MOST_LABELS:
        raise DataError(_too_many(entry))
    numbers = np.zeros(values.shape, np.uint8)
    for place, label in enumerate(labels, 1):
        numbers[(values > label - 0.5) & (values < label + 0.5)] = place
    return LabelMap(numbers, [(label,) for label in labels])


def _of_picture(mask: Mask) -> LabelMap:
    """Tell labels from the shades that smoothing and compression leave at their edges."""
    values = np.rint(mask.values).astype(np.int32)
    marked = values.any(axis=2) if mask.is_numbered else mask.marked
    codes = values @ _DIGITS[: values.shape[2]]
    _, first, which, counts = np.unique(codes[marked], True, True, True)

    def shares(has: np.ndarray) -> np.ndarray:
        return np.bincount(which, has[marked], len(counts)) / counts

    if mask.is_numbered:
        is_exact = True
    elif len(counts) <= _FEW_VALUES:  # Unlike a shade, a thin line lies between no two values.
        is_exact = bool((shares(in_flat_block(codes) | ~_is_between(values, 3, 0)) > 0.5).all())
    else:
        is_flat = len(counts) <= MOST_LABELS and shares(in_flat_block(codes)).all()
        is_exact = bool(is_flat and np.median(shares(_is_edge(values))) < 0.5)
    if not is_exact:
        return _among_shades(values, marked)
    if len(counts) > MOST_LABELS:
        raise DataError(_too_many(str(mask.path)))
    numbers = np.zeros(marked.shape, np.uint8)
    numbers[marked] = which + 1
    return LabelMap(numbers[None], [*map(_value, values[marked][first])])


def _among_shades(values: np.ndarray, marked: np.ndarray) -> LabelMap:
    """Find the values that fill regions, and give the pixels at the edges to the nearest region."""
    from scipy import ndimage  # Slow to import.

    def near(value: np.ndarray) -> np.ndarray:
        return np.abs(values - value).max(axis=2) <= 1.5 * NEAR

    ground = np.median(values[~marked], axis=0) if not marked.all() else np.full(1, -np.inf)
    is_plain, labels = ~_is_edge(values), list[Value]()
    numbers = np.where(is_plain & near(ground), 0, -1)
    least = max(_FEWEST_PIXELS, _LEAST_SHARE * marked.sum())
    while (free := is_plain & (numbers < 0)).sum() >= least:
        codes = values[free] @ _DIGITS[: values.shape[2]]
        _, first, counts = np.unique(codes, return_index=True, return_counts=True)
        if (own := free & near(value := values[free][first[counts.argmax()]])).sum() < least:
            break
        labels.append(_value(value))
        numbers[own] = len(labels)
    if len(labels) == 1:  # Its edge is cut halfway.
        to_label, to_ground = (np.abs(values - one).max(axis=2) for one in (labels[0], ground))
        marked = marked & ((to_label < to_ground) | (is_plain & (numbers != 0)))
    if len(labels) < 2:
        return LabelMap(marked[None].astype(np.uint8), labels or [()], False)
    nearest = ndimage.distance_transform_edt(numbers < 0, return_indices=True)[1]
    return LabelMap(numbers[*nearest][None].astype(np.uint8), labels, False)


def _is_edge(values: np.ndarray) -> np.ndarray:
    return _is_between(values, max(7, min(values.shape[:2]) // 16), NEAR)


def _is_between(values: np.ndarray, side: int, margin: int) -> np.ndarray:
    """Find the pixels that have both a lower and a higher value in a square around them."""
    from scipy import ndimage  # Slow to import.

    has_lower = ndimage.minimum_filter(values, (side, side, 1)) < values - margin
    return (has_lower & (ndimage.maximum_filter(values, (side, side, 1)) > values + margin)).any(2)


def _value(colour: np.ndarray) -> Value:
    return tuple((colour[:1] if np.ptp(colour) == 0 else colour).tolist())


def _too_many(entry: str) -> str:
    return (
        f"The mask {entry} has more than {MOST_LABELS} labels. If they number the lesions, save "
        "them all with one value."
    )
