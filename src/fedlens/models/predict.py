"""Prediction from a saved model and raw images."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.data.images.augment import to_input
from fedlens.data.images.decode import fit_square, load_image
from fedlens.data.images.formats import is_image
from fedlens.data.sources.layouts.base import list_files
from fedlens.data.sources.layouts.companions import find_originals
from fedlens.errors import DataError, ModelError, StorageError, suggest
from fedlens.models.adjustment import Adjustment, read_calibration
from fedlens.models.bundle import DESCRIPTION, Bundle
from fedlens.models.device import choose_compute
from fedlens.models.inference import from_pixels, logits_of
from fedlens.params.schema import Runtime
from fedlens.progress import log, track
from fedlens.storage.locations import runs_folder

PathLike = str | os.PathLike[str]
BATCH = 8


class Predictor:
    def __init__(self, bundle: Bundle, client: str | None = None, calibrated: bool = True) -> None:
        self.bundle = bundle
        stored = read_calibration(bundle.folder) if calibrated else None
        adjustments = stored[1] if stored else {}
        sites = [site for site in adjustments if site is not None]
        if client is not None and sites and not bundle.clients and client not in sites:
            raise ModelError(
                f"'{client}' has no calibration of its own. {suggest(client, sites)} Without a "
                "client, the global one is used."
            )
        network = bundle.network(client if bundle.clients or not sites else None)
        self.adjustment = adjustments.get(client, Adjustment())
        network.restore(self.adjustment.statistics)
        self.network = choose_compute(Runtime(precision="float32")).place(network)

    def __call__(self, images: Sequence[PathLike | np.ndarray]) -> pd.DataFrame:
        """`prediction` and `p_<class>` for files, or for uint8 (height, width, 3) arrays."""
        classes, starts = self.bundle.classes, track(range(0, len(images), BATCH), "Predicting")
        squares = (list(map(self._pixels, images[start : start + BATCH])) for start in starts)
        batches = (to_input(pixels, self.bundle.image, self.network.device) for pixels in squares)
        logits = logits_of(self.network, from_pixels(self.network, batches)).numpy()
        probabilities = self.adjustment.probabilities(logits)
        decided = self.adjustment.decide(probabilities, self.bundle.positive_index)
        table = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
        table.insert(0, "prediction", [classes[index] for index in decided])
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
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    client: str | None = None,
    calibrated: bool = True,
) -> pd.DataFrame:
    """Classify images with a trained model.

    Args:
        model: A run's id, a run's folder or a bundle's folder.
        images: Files or folders.
        client: Whose model or calibration to use, where each site has its own.
        calibrated: Whether to apply the stored warm-up, temperature and threshold.

    Returns:
        One row for each image: `path`, `prediction`, and `p_<class>` for each class.

    Example:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> list(fedlens.predict(run.run_id, run.manifest["path"][:3]))
        ['path', 'prediction', 'p_benign', 'p_malignant']
    """
    paths = image_files(images)
    bundle = find_bundle(model)
    for caution in bundle.cautions:
        log.warning(caution)
    if bundle.privacy and not bundle.privacy.holds:
        log.warning("This model's privacy noise was seeded. It carries no privacy guarantee.")
    table = Predictor(bundle, client, calibrated)(paths)
    table.insert(0, "path", [str(path) for path in paths])
    return table


def find_bundle(model: PathLike) -> Bundle:
    for folder in (Path(model), Path(model) / "model", runs_folder() / model / "model"):
        if (folder / DESCRIPTION).is_file():
            return Bundle.open(folder)
    raise StorageError(
        f"There is no model at '{model}'. Give the id of a run in {runs_folder()}, or a folder "
        f"that holds {DESCRIPTION}."
    )


def image_files(named: PathLike | Iterable[PathLike]) -> list[Path]:
    files = []
    for path in map(Path, [named] if isinstance(named, str | os.PathLike) else named):
        if not path.exists():
            raise DataError(f"{path} does not exist. Name an image, or a folder of images.")
        found = [path]
        if path.is_dir():
            found = list(find_originals(list(filter(is_image, list_files(path))), path).masks)
        if not found:
            raise DataError(f"There are no images in {path}. Name a folder that has some.")
        files += found
    return files
