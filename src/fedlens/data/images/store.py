"""The image store: each image is resized once, and found again by its content."""

from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import PIL

from fedlens.data.images.decode import DECODER_VERSION, fit_square, load_image
from fedlens.data.images.intensity import Window
from fedlens.data.images.masks import apply_crop
from fedlens.data.images.threads import ahead
from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings
from fedlens.storage.cache import Cache
from fedlens.storage.files import file_digest, signature


class ImageRef(NamedTuple):
    path: str
    digest: str
    crop: str

    @property
    def key(self) -> str:
        return signature(self.digest, self.crop) if self.crop else self.digest


def image_refs(rows: pd.DataFrame) -> list[ImageRef]:
    columns = (rows["path"], rows["digest"], rows["crop"].fillna(""))
    return list(map(ImageRef, *(column.tolist() for column in columns)))


def load_unchanged(
    path: str, digest: str, frame: int | str | None, window: Window | None = None
) -> np.ndarray:
    pixels = load_image(path, frame, window)
    # New pixels cached under the old digest would mislead every later run.
    if file_digest(Path(path)) != digest:
        raise DataError(f"{path} changed during the run. Start the run again.")
    return pixels


class ImageStore:
    def __init__(self, settings: ImageSettings, cache: Cache) -> None:
        self.settings = settings
        fitting = settings.model_dump(exclude={"intensity"})
        self.signature = signature(DECODER_VERSION, PIL.__version__, fitting)
        shape = (settings.size, settings.size, 3)
        self._shelf = cache.shelf(self.signature, shape, np.uint8, in_memory=False)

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
        whole = load_unchanged(
            image.path, image.digest, self.settings.frame, self.settings.fixed_window
        )
        return fit_square(apply_crop(whole, image.crop), self.settings), image.key

    def _kept(self, pixels: np.ndarray, key: str | None) -> np.ndarray:
        if key and key not in self._shelf:
            self._shelf.put(key, pixels)
        return pixels
