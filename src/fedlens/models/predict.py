"""Prediction from a saved model and raw images."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedlens.data.augment import to_input
from fedlens.data.formats import is_image
from fedlens.data.images import fit_square, load_image
from fedlens.data.layouts.base import list_files
from fedlens.data.layouts.companions import find_originals
from fedlens.errors import DataError, StorageError
from fedlens.models.bundle import DESCRIPTION, Bundle
from fedlens.models.device import choose_compute
from fedlens.params.schema import Runtime
from fedlens.progress import log, track
from fedlens.storage.locations import runs_folder

PathLike = str | os.PathLike[str]
BATCH = 8


class Predictor:
    def __init__(self, bundle: Bundle, client: str | None = None) -> None:
        self.bundle = bundle
        self._compute = choose_compute(Runtime(precision="float32"))
        self._network = self._compute.place(bundle.network(client))

    @torch.no_grad()
    def __call__(self, images: Sequence[PathLike | np.ndarray]) -> pd.DataFrame:
        """`prediction` and `p_<class>` for files, or for uint8 (height, width, 3) arrays."""
        classes = self.bundle.classes
        probabilities = np.zeros((len(images), len(classes)))
        for start in track(range(0, len(images), BATCH), "Predicting"):
            pixels = [self._pixels(image) for image in images[start : start + BATCH]]
            logits = self._network(to_input(pixels, self.bundle.image, self._compute.device))
            probabilities[start : start + BATCH] = logits.cpu().double().softmax(dim=1).numpy()
        table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
        table.insert(0, "prediction", [classes[index] for index in probabilities.argmax(axis=1)])
        return table

    def _pixels(self, image: PathLike | np.ndarray) -> np.ndarray:
        if not isinstance(image, np.ndarray):
            image = load_image(image, self.bundle.image.frame)
        elif image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise DataError(
                f"An image must be uint8 (height, width, 3), not {image.dtype} {image.shape}. "
                "fedlens.load_image gives that."
            )
        return fit_square(image, self.bundle.image)


def predict(
    model: PathLike, images: PathLike | Iterable[PathLike], client: str | None = None
) -> pd.DataFrame:
    """Classify image files and folders with a run id, a run folder or a bundle folder."""
    paths = _image_files([images] if isinstance(images, str | os.PathLike) else images)
    bundle = _find_bundle(model)
    if bundle.synthetic:
        log.warning("This model was trained on synthetic images. It says nothing of real ones.")
    if bundle.cropped:
        log.warning("This model was trained on crops around lesions. Give it such crops.")
    table = Predictor(bundle, client)(paths)
    table.insert(0, "path", [str(path) for path in paths])
    return table


def _find_bundle(model: PathLike) -> Bundle:
    for folder in (Path(model), Path(model) / "model", runs_folder() / model / "model"):
        if (folder / DESCRIPTION).is_file():
            return Bundle.open(folder)
    raise StorageError(
        f"There is no model at '{model}'. Give the id of a run in {runs_folder()}, or a folder "
        f"that holds {DESCRIPTION}."
    )


def _image_files(named: Iterable[PathLike]) -> list[Path]:
    files = []
    for path in map(Path, named):
        if not path.exists():
            raise DataError(f"{path} does not exist. Name an image, or a folder of images.")
        found = [path]
        if path.is_dir():
            found = list(find_originals(list(filter(is_image, list_files(path))), path).masks)
        if not found:
            raise DataError(f"There are no images in {path}. Name a folder that has some.")
        files += found
    return files
