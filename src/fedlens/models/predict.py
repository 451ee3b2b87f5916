"""Prediction from a saved model and raw images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.data.images.augment import to_input
from fedlens.data.images.decode import fit_square
from fedlens.data.images.formats import is_image
from fedlens.data.images.threads import ahead
from fedlens.data.sources.layouts.companions import find_originals
from fedlens.data.sources.listing import list_files
from fedlens.errors import (
    DataError,
    ModelError,
    ParamsError,
    StorageError,
    listed,
    readable_name,
    suggest,
)
from fedlens.models.activations import CHUNK
from fedlens.models.adjustment import Adjustment, read_calibration
from fedlens.models.bundle import DESCRIPTION, SHARED, Bundle, model_name
from fedlens.models.device import choose_compute
from fedlens.models.inference import from_pixels, infer, joined
from fedlens.models.limits import read_limits, status_of
from fedlens.models.measures import measure_squares
from fedlens.models.network import Network
from fedlens.params.messages import validated
from fedlens.params.schema import Runtime
from fedlens.progress import log, track
from fedlens.storage.files import read_document, reading
from fedlens.storage.locations import runs_folder
from fedlens.storage.run_index import FORMAT_VERSION, SUMMARY, find, stored_runs

PathLike = str | os.PathLike[str]
BATCH = 8
ANSWERS_ANYTHING = "This model has no limits for abstaining, so it answers for any picture."


class Predictor:
    def __init__(
        self,
        bundle: Bundle,
        client: str | None = None,
        calibrated: bool = True,
        device: str | None = None,
    ) -> None:
        self.bundle, self.name = bundle, model_name(client or bundle.owner)
        stored = read_calibration(bundle.folder) if calibrated else None
        adjustments = stored[1] if stored else {}
        sites = [site for site in adjustments if site is not None]
        client = None if client == bundle.owner else client
        if client is not None and sites and not bundle.clients and client not in sites:
            raise ModelError(
                f"'{client}' has no calibration of its own. {suggest(client, sites)} Without a "
                "site, the global one is used."
            )
        network = bundle.network(client if bundle.clients or not sites else None)
        self.adjustment = adjustments.get(client, Adjustment())
        network.restore(self.adjustment.statistics)
        self.limits = read_limits(
            bundle.folder, bool(self.adjustment.statistics), self.name == SHARED
        )[0]
        self.network = place_for_use(network, bundle, device)

    def __call__(self, images: Sequence[PathLike | np.ndarray]) -> pd.DataFrame:
        """Return the columns of `predict`, for files or for uint8 (height, width, 3) arrays."""
        errors: dict[int, DataError] = {}
        parts = [self._score(squares, sides) for squares, sides in self._readable(images, errors)]
        if errors and not parts:
            raise errors[0]
        for error in errors.values():
            log.warning(f"{error} It has no prediction.")
        table = pd.concat(parts) if parts else pd.DataFrame(columns=self._columns)
        table.index = pd.RangeIndex(len(images)).difference(list(errors))
        table = table.reindex(range(len(images))).fillna({"reason": "unreadable"})
        table.insert(table.shape[1] - 1, "status", table["reason"].map(status_of))
        return table.assign(model=self.name)

    @property
    def _columns(self) -> list[str]:
        return ["prediction", *(f"p_{name}" for name in self.bundle.classes), "reason"]

    def _readable(
        self, images: Sequence[PathLike | np.ndarray], errors: dict[int, DataError]
    ) -> Iterator[tuple[Sequence[np.ndarray], Sequence[int]]]:
        """Batches of squares, with each image's own shorter side."""
        size = CHUNK[self.network.device.type]
        read = enumerate(track(ahead(self._fitted, images, size), "Predicting", len(images)))
        while batch := dict(islice(read, size)):
            errors |= {at: one for at, one in batch.items() if isinstance(one, DataError)}
            if good := [one for one in batch.values() if not isinstance(one, DataError)]:
                yield [square for square, _ in good], [side for _, side in good]

    def _score(self, squares: Sequence[np.ndarray], sides: Sequence[int]) -> pd.DataFrame:
        inputs = to_input(squares, self.bundle.image, self.network.device)
        outputs = joined(infer(self.network, from_pixels(self.network, [inputs])))
        probabilities = self.adjustment.probabilities(outputs.logits.double().numpy())
        decided = self.adjustment.decide(probabilities, self.bundle.target)
        seen = (measure_squares(squares), np.array(sides), outputs, decided)
        reasons = self.limits.reasons(*seen).tolist() if self.limits else ""
        cells = ([self.bundle.classes[index] for index in decided], *probabilities.T, reasons)
        return pd.DataFrame(dict(zip(self._columns, cells, strict=True)))

    def _fitted(self, image: PathLike | np.ndarray) -> tuple[np.ndarray, int] | DataError:
        if not isinstance(image, np.ndarray):
            try:
                image = self.bundle.load_image(image)
            except DataError as error:
                return error
        elif image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise DataError(
                f"An image must be uint8 (height, width, 3), not {image.dtype} {image.shape}. "
                "fedlens.load_image gives that."
            )
        return fit_square(image, self.bundle.image), min(image.shape[:2])


def predict(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    client: str | None = None,
    calibrated: bool = True,
    device: str | None = None,
) -> pd.DataFrame:
    """Classify images with a trained model.

    Args:
        model: A run's id, a run's folder or a bundle's folder.
        images: Files or folders.
        client: Whose model or calibration to use, where each site has its own.
        calibrated: Whether to apply the stored calibration and operating point.
        device: As `runtime.device`. If left out, the run's own where this machine has it.

    Returns:
        One row for each image: `path`, `prediction`, `p_<class>` for each class, `status`,
        `reason`, and the `model` that answered. Trust the prediction only where the status is `ok`,
        and not `unsure`, `unfamiliar` or `poor_quality`. A file that cannot be read has none.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> list(fedlens.predict(run.run_id, run.manifest["path"][:3]))
        ['path', 'prediction', 'p_benign', 'p_malignant', 'status', 'reason', 'model']
    """
    paths = image_files(images)
    bundle = find_bundle(model)
    for caution in bundle.cautions:
        log.warning(caution)
    if bundle.privacy and not bundle.privacy.holds:
        log.warning("This model's privacy noise was seeded. It carries no privacy guarantee.")
    predictor = Predictor(bundle, client, calibrated, device)
    if predictor.limits is None:
        log.warning(f"{ANSWERS_ANYTHING} fedlens.calibrate(run), or make evaluate, adds them.")
    if calibrated and read_calibration(bundle.folder) is None:
        log.warning(
            "This model was stored without an operating point, so it may miss most cases. "
            "fedlens.calibrate(run), or make evaluate, gives it one."
        )
    if bundle.clients and client is None:
        names = listed(bundle.clients)
        log.info(f"The shared model answers. For a site's own, name it as `client`: {names}.")
    table = predictor(paths)
    table.insert(0, "path", [str(readable_name(path)) for path in paths])
    return table


def place_for_use(network: Network, bundle: Bundle, device: str | None) -> Network:
    """Place a network in float32 on the device that is named, or else on the run's."""
    if device is None and (summary := bundle.folder.parent / SUMMARY).exists():
        with suppress(ParamsError, StorageError), reading(summary):  # It may be another machine's.
            runtime = read_document(summary, FORMAT_VERSION)["params"]["runtime"]
            return place_for_use(network, bundle, runtime["device"])
    settings = {"device": device or "auto", "precision": "float32"}
    return choose_compute(validated(Runtime, settings, "runtime")).place(network)


def find_bundle(model: PathLike) -> Bundle:
    for folder in (Path(model), Path(model) / "model", runs_folder() / model / "model"):
        if (folder / DESCRIPTION).is_file():
            return Bundle.open(folder)
    try:
        return Bundle.open(runs_folder() / find(os.fspath(model), stored_runs()).id / "model")
    except StorageError as error:
        raise StorageError(
            f"There is no model at '{model}'. {error} Or give a folder that holds {DESCRIPTION}."
        ) from error


def image_files(named: PathLike | Iterable[PathLike]) -> list[Path]:
    files = []
    for path in map(Path, [named] if isinstance(named, str | os.PathLike) else named):
        if not path.exists():
            raise DataError(f"{path} does not exist. Name an image, or a folder of images.")
        if not (images := _images_in(path) if path.is_dir() else [path]):
            raise DataError(f"There are no images in {path}. Name a folder that has some.")
        files += images
    return files


def _images_in(folder: Path) -> list[Path]:
    """List the images, without their masks."""
    unreadable: dict[Path, str] = {}
    images = list(filter(is_image, list_files(folder, unreadable=unreadable)))
    originals = find_originals(images, folder, keep_copies=True)
    for path, reason in unreadable.items():
        log.warning(f"{path} is left out: {reason}.")
    if masks := [path.name for path in originals.left_out]:
        log.info(
            f"{len(masks):,} masks are left out: {listed(masks, 3)}. Name one to have it used."
        )
    return list(originals.masks)
