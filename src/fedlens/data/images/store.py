"""The image store: each image is resized once, and found again by its content."""

import json
from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np
import pandas as pd
import PIL

from fedlens.data.images.decode import (
    DECODER_VERSION,
    fit_square,
    load_frames,
    load_image,
    naming,
    read_header,
)
from fedlens.data.images.formats import spaced_frames
from fedlens.data.images.intensity import Window
from fedlens.data.images.masks import apply_crop
from fedlens.data.images.threads import ahead
from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings
from fedlens.storage.cache import Cache
from fedlens.storage.columns import COVARIATES, IMAGES
from fedlens.storage.files import file_digest, signature

_FRAMES_AT_ONCE = 32


class ImageRef(NamedTuple):
    """An image or a frame. As the first of a case, it carries the rest of that."""

    path: str
    digest: str
    crop: str
    frame: int | None = None
    others: tuple["ImageRef", ...] = ()
    covariates: tuple[str | None, ...] = ()

    @property
    def key(self) -> str:
        frame = () if self.frame is None else (self.frame,)
        return signature(self.digest, self.crop, *frame) if self.crop or frame else self.digest

    @property
    def images(self) -> tuple["ImageRef", ...]:
        """Each image of the case, by itself."""
        if not (self.others or self.covariates):
            return (self,)
        return (self._replace(others=(), covariates=()), *self.others)


def image_refs(rows: pd.DataFrame) -> list[ImageRef]:
    columns = (rows["path"], rows["digest"], rows["crop"].fillna(""))
    refs = list(map(ImageRef, *(column.tolist() for column in columns)))
    for at, listing in enumerate(rows.get(IMAGES, ())):
        if isinstance(listing, str):
            first, *others = starmap(ImageRef, json.loads(listing))
            refs[at] = first._replace(others=tuple(others))
    for at, cells in enumerate(rows.get(COVARIATES, ())):
        refs[at] = refs[at]._replace(covariates=tuple(json.loads(cells)))
    return refs


def load_unchanged(
    path: str, digest: str, frame: int | str | None, window: Window | None = None
) -> np.ndarray:
    pixels = load_image(path, "middle" if frame is None else frame, window)
    _require_unchanged(path, digest)
    return pixels


def _require_unchanged(path: str, digest: str) -> None:
    # New pixels cached under the old digest would mislead every later run.
    if file_digest(Path(path)) != digest:
        raise DataError(f"{path} changed during the run. Start the run again.")


class ImageStore:
    def __init__(self, settings: ImageSettings, cache: Cache) -> None:
        self.settings = settings
        fitting = settings.model_dump(exclude={"intensity", "most_frames"})
        self.signature = signature(DECODER_VERSION, PIL.__version__, fitting)
        shape = (settings.size, settings.size, 3)
        self._shelf = cache.shelf(self.signature, shape, np.uint8, in_memory=False)
        self._reading_frames, self._frames = Lock(), dict[tuple[str, int | None], np.ndarray]()

    def get(self, image: ImageRef) -> np.ndarray:
        """Return the image before intensity scaling and augmentation, as uint8 (size, size, 3)."""
        return self._kept(*self._read(image))

    def each(self, images: Iterable[ImageRef], most_ahead: int = 16) -> Iterator[np.ndarray]:
        """Yield the images while threads decode the next ones.

        Only this thread writes to the cache.
        """
        return starmap(self._kept, ahead(self._read, images, most_ahead))

    def _read(self, image: ImageRef) -> tuple[np.ndarray, str | None]:
        """Read one image, and give its key if the cache lacks it."""
        if (pixels := self._shelf.get(image.key)) is not None:
            return pixels, None
        if image.frame is not None:
            return self._frame(image, image.frame), image.key
        whole = load_unchanged(
            image.path, image.digest, self.settings.frame, self.settings.fixed_window
        )
        return fit_square(apply_crop(whole, image.crop), self.settings), image.key

    def _frame(self, image: ImageRef, frame: int) -> np.ndarray:
        """Read a frame with those around it, since a clip has to be decoded from its start."""
        with self._reading_frames:
            if (image.digest + image.crop, frame) not in self._frames:
                with naming(path := Path(image.path)):
                    count = read_header(path, None).frames
                spaced = sorted(spaced_frames(count, self.settings.most_frames))
                spaced = spaced if frame in spaced else list(range(count))  # As for a mask.
                block = spaced[spaced.index(frame) // _FRAMES_AT_ONCE * _FRAMES_AT_ONCE :][
                    :_FRAMES_AT_ONCE
                ]
                frames = zip(
                    block, load_frames(path, block, self.settings.fixed_window), strict=True
                )
                squares = {
                    (image.digest + image.crop, n): fit_square(
                        apply_crop(whole, image.crop), self.settings
                    )
                    for n, whole in frames
                }
                _require_unchanged(image.path, image.digest)
                self._frames = dict([*self._frames.items()][-_FRAMES_AT_ONCE:]) | squares
            return self._frames[image.digest + image.crop, frame]

    def _kept(self, pixels: np.ndarray, key: str | None) -> np.ndarray:
        if key and key not in self._shelf:
            self._shelf.put(key, pixels)
        return pixels
