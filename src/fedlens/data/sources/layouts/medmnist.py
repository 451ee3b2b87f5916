"""A MedMNIST `.npz` (Yang et al. 2023), unpacked once to PNG files in `data/medmnist/`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.listing import list_files
from fedlens.data.splits import SPLITS
from fedlens.errors import DataError, listed
from fedlens.progress import track
from fedlens.storage.files import file_digest, staged
from fedlens.storage.locations import data_folder

# The archives hold numbers only. Other sets' classes keep theirs; `relabel` names them.
_CLASSES = {"breastmnist": ("malignant", "benign"), "pneumoniamnist": ("normal", "pneumonia")}


def matches(folder: Folder) -> bool:
    return any(path.suffix == ".npz" for path in folder.files) and not folder.images


def read(folder: Folder) -> list[Sample]:
    archives = [path for path in folder.files if path.suffix == ".npz"]
    if len(archives) != 1:
        names = listed([path.name for path in archives]) or "none"
        raise DataError(f"One .npz file is needed in {folder.root}; found {names}. Name the file.")
    archive = archives[0]
    unpacked = data_folder() / "medmnist" / file_digest(archive)[:12]
    unpacked.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(unpacked.parent / ".lock"):
        if not unpacked.exists():
            with staged(unpacked) as scratch:
                _unpack(archive, scratch)
    classes = {
        str(n): name
        for n, name in enumerate(_CLASSES.get(archive.stem.lower().partition("_")[0], ()))
    }
    if not classes:
        folder.notes.append("The classes are the archive's numbers; relabel can name them.")
    folder.root, folder.left_out[archive] = unpacked, "it is the archive that holds the images"
    return [
        Sample(path, classes.get(path.parent.name, path.parent.name), split=path.parts[-3])
        for path in list_files(unpacked)
    ]


def _unpack(archive: Path, target: Path) -> None:
    for split in SPLITS:
        try:
            with np.load(archive, allow_pickle=False) as arrays:
                images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(
                f"{archive} is not a MedMNIST archive with {split}_images and {split}_labels. "
                "Download it again."
            ) from error
        if images.dtype != np.uint8 or not (images.ndim == 3 or images.shape[3:] == (3,)):
            raise DataError(f"{archive} holds volumes, not 8-bit images. Use a 2D MedMNIST set.")
        if labels.size != len(images) or labels.dtype.kind not in "iu":
            raise DataError(f"{archive} has not one class for each image. Use a single-label set.")
        for number, label in enumerate(track(labels.ravel().tolist(), f"Unpacking {split}")):
            (place := target / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).save(place / f"{number:06d}.png")


LAYOUT = Layout(matches, read)
