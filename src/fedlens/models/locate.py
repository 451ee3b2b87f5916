"""Where a saved model finds the lesion."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedlens.errors import ModelError
from fedlens.models.network import Network
from fedlens.models.new_masks import NewImage
from fedlens.models.outlines import square_maps
from fedlens.models.predict import PathLike, find_bundle, image_files, place_for_use
from fedlens.progress import log, track


def locate(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    client: str | None = None,
    device: str | None = None,
) -> list[np.ndarray]:
    """Find the lesion in each image. No mask is needed.

    Args:
        model: A run's id, a run's folder or a bundle's folder: of masks, or with a lesion head.
        images: Files or folders, in the order in which `predict` lists them.
        client: Whose model to use, where each site has its own.
        device: As for `predict`.

    Returns:
        For each image, a float array of its height and width, from 0 to 1. The lesion is where
        that is above 0.5. A model of masks gives all frames of a clip, and a NIfTI file's shape.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params({"model.features": ["lesion"]}))
        >>> [found] = fedlens.locate(run.run_id, run.manifest["path"][0])
        >>> found.shape == fedlens.load_image(run.manifest["path"][0]).shape[:2]
        True
    """
    paths, bundle = image_files(images), find_bundle(model)
    if not {"lesion", "patches"} & {*bundle.features}:
        raise ModelError(
            "This model has no lesion head. Train one on images with a few masks, with "
            "model.features=[layers,lesion] or train.strategy=auto."
        )
    for caution in bundle.cautions:
        log.warning(caution)
    network = place_for_use(bundle.network(client), bundle, device)
    files = (NewImage.of(path, bundle) for path in track(paths, "Locating"))
    return [
        file.as_stored(np.stack([frame.maps.sum(axis=0) for frame in file.outlined(network)]))
        for file in files
    ]


@torch.no_grad()
def lesion_maps(network: Network, images: Tensor) -> np.ndarray:
    """Return (N, size, size), from 0 to 1."""
    return np.sum(square_maps(network, network.eval().extract(images)[0]), axis=1)
