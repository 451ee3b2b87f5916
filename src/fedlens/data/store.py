"""The image store: each image is decoded and resized once, and found again by its content."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import PIL

from fedlens.data.images import fit_square, load_image
from fedlens.errors import DataError
from fedlens.params.data import Image as ImageSettings
from fedlens.progress import track
from fedlens.storage.cache import Cache
from fedlens.storage.file_index import FileIndex
from fedlens.storage.files import signature

# Raise this when a change to decoding or fitting changes any pixel.
DECODER_VERSION = 1


class ImageRef(NamedTuple):
    path: str
    digest: str


def image_refs(rows: pd.DataFrame) -> list[ImageRef]:
    return list(map(ImageRef, rows["path"].tolist(), rows["digest"].tolist()))


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror}. Restore or remove the file."
        ) from error


def file_digests(folder: Path, paths: Sequence[Path]) -> list[str]:
    index = FileIndex("digests", str(folder))
    digests = []
    for path in track(paths, "Reading files"):
        if (digest := index.get(path)) is None:
            digest = file_digest(path)
            index.put(path, digest)
        digests.append(digest)
    index.save()
    return digests


class ImageStore:
    def __init__(self, settings: ImageSettings, cache: Cache) -> None:
        self.settings = settings
        self.signature = signature(DECODER_VERSION, PIL.__version__, settings.model_dump())
        shape = (settings.size, settings.size, 3)
        self._shelf = cache.shelf(self.signature, shape, np.uint8, in_memory=False)

    def get(self, image: ImageRef) -> np.ndarray:
        """Exactly what the model sees, before augmentation: uint8 (size, size, 3)."""
        pixels = self._shelf.get(image.digest)
        if pixels is None:
            pixels = fit_square(load_image(image.path), self.settings)
            # New pixels under the old digest would mislead every later run.
            if file_digest(Path(image.path)) != image.digest:
                raise DataError(f"{image.path} changed during the run. Start the run again.")
            self._shelf.put(image.digest, pixels)
        return pixels
