"""The masks of a manifest's rows, in a study of masks: to score against, and to learn from."""

import json
import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from fedlens.data.images.decode import fit_square
from fedlens.data.images.label_maps import entries_digest, read_label_map
from fedlens.data.images.mask_files import stretched_to
from fedlens.data.images.store import ImageRef, image_refs
from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings
from fedlens.storage.columns import IMAGES, MASK_LABELS

# Every round needs them again. Compressed, each takes about a kilobyte.
_KEPT = 200_000


class TrueMask(NamedTuple):
    image: ImageRef
    entries: str
    size: tuple[int, int]
    """Its image's width and height."""
    described: str
    """As in `MASK_LABELS`."""
    classes: tuple[str, ...]
    settings: ImageSettings

    @property
    def images(self) -> list[ImageRef]:
        """Its image, or every frame of that."""
        image, frames = self.image.images[0], json.loads(self.described)["frames"]
        return [image._replace(frame=n) for n in range(frames)] if frames > 1 else [image]

    @property
    def labels(self) -> np.ndarray:
        """(frames, height, width): 0 for the ground, and otherwise a place in `classes`, from 1."""
        return np.stack([*map(_unpacked, _frames(self._whole))])

    def shares(self, frame: int | None, side: int) -> np.ndarray:
        """Return (labels, side, side): each label's share of each place of the model's square."""
        return _unpacked(_fitted(self._whole, frame or 0, side)) / np.float32(255)

    @property
    def _whole(self) -> "TrueMask":
        return self._replace(image=ImageRef(self.image.path, self.image.digest, ""))


def true_masks(
    rows: pd.DataFrame, classes: Sequence[str], settings: ImageSettings
) -> list[TrueMask]:
    sizes = zip(rows["width"].tolist(), rows["height"].tolist(), strict=True)
    parts = zip(image_refs(rows), rows["masks"], sizes, rows[MASK_LABELS], strict=True)
    return [TrueMask(*part, tuple(classes), settings) for part in parts]


def by_frame(rows: pd.DataFrame) -> pd.DataFrame:
    """Repeat a volume's row for each frame that trains, which is then its only image."""
    if IMAGES not in rows:
        return rows

    def singly(listing: str) -> list[str]:
        return [json.dumps([image]) for image in json.loads(listing)]

    listings = rows[IMAGES].astype(object).map(singly, na_action="ignore")
    return rows.assign(**{IMAGES: listings}).explode(IMAGES, ignore_index=True)


def value_text(value: Sequence[int]) -> str:
    return " ".join(map(str, value))


_Packed = tuple[tuple[int, ...], bytes]


def _packed(array: np.ndarray) -> _Packed:
    return array.shape, zlib.compress(array.tobytes(), 1)


def _unpacked(packed: _Packed) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed[1]), np.uint8).reshape(packed[0])


@lru_cache(_KEPT)
def _frames(mask: TrueMask) -> list[_Packed]:
    entries, described = mask.entries.split("|"), json.loads(mask.described)
    if entries_digest(entries) != described["digest"]:
        raise DataError(f"The mask {entries[0]} has changed since the run began. Train again.")
    read = read_label_map(Path(mask.image.path), entries, mask.size, mask.settings.frame)
    names = (described["labels"][value_text(value)] for value in read.values)
    places = [0, *(mask.classes.index(n) + 1 if n in mask.classes else 0 for n in names)]
    return [_packed(np.array(places, np.uint8)[frame]) for frame in read.numbers]


@lru_cache(_KEPT)
def _fitted(mask: TrueMask, frame: int, side: int) -> _Packed:
    labels, planes = stretched_to(_unpacked(_frames(mask)[frame]), *mask.size), []
    for number in range(1, len(mask.classes) + 1):
        square = np.atleast_3d(fit_square((labels == number) * np.uint8(255), mask.settings))
        planes.append(Image.fromarray(square[..., 0]).resize((side, side), Image.Resampling.BOX))
    return _packed(np.array(planes))
