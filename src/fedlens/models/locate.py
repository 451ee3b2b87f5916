"""Where a saved model's lesion head finds the lesion."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from fedlens.data.images.augment import to_input
from fedlens.data.images.decode import fit_square, unfit_square
from fedlens.errors import ModelError
from fedlens.models.network import Network
from fedlens.models.predict import BATCH, PathLike, find_bundle, image_files, place_for_use
from fedlens.progress import log, track

OUTLINE = 0.5
"""The level of a map at which the lesion's outline is drawn."""
_SMOOTHING = 0.7
# A map is stretched to its own peak, but a faint one no further than this.
_LEAST_PEAK = 0.4
SECOND_LESION = 0.8
"""The share of the highest peak that another region needs for an outline."""


def locate(
    model: PathLike,
    images: PathLike | Iterable[PathLike],
    client: str | None = None,
    device: str | None = None,
) -> list[np.ndarray]:
    """Find the lesion in each image. No mask is needed.

    Args:
        model: A run's id, a run's folder or a bundle's folder, with `lesion` in `model.features`.
        images: Files or folders, in the order in which `predict` lists them.
        client: Whose model to use, where each site has its own.
        device: As for `predict`.

    Returns:
        For each image, a float array of its height and width, from 0 to 1. The lesion is where
        that is above 0.5.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params({"model.features": ["lesion"]}))
        >>> [found] = fedlens.locate(run.run_id, run.manifest["path"][0])
        >>> found.shape == fedlens.load_image(run.manifest["path"][0]).shape[:2]
        True
    """
    paths, bundle = image_files(images), find_bundle(model)
    if "lesion" not in bundle.features:
        raise ModelError(
            "This model has no lesion head. Train one on images with a few masks, with "
            "model.features=[layers,lesion] or train.strategy=auto."
        )
    for caution in bundle.cautions:
        log.warning(caution)
    network = place_for_use(bundle.network(client), bundle, device)
    settings, maps = bundle.image, []
    for start in track(range(0, len(paths), BATCH), "Locating"):
        wholes = [bundle.load_image(path) for path in paths[start : start + BATCH]]
        inputs = to_input(
            [fit_square(whole, settings) for whole in wholes], settings, network.device
        )
        for whole, square in zip(wholes, lesion_maps(network, inputs), strict=True):
            maps.append(unfit_square(square, whole.shape[1], whole.shape[0], settings))
    return maps


@torch.no_grad()
def lesion_maps(network: Network, images: Tensor) -> np.ndarray:
    """Return (N, size, size), from 0 to 1."""
    by_branch = [branch.extract(images).patches for branch in network.eval().branches]
    return np.stack(
        [lesion_map(network, image_patches) for image_patches in zip(*by_branch, strict=True)]
    )


def lesion_map(network: Network, patches: Sequence[Tensor]) -> np.ndarray:
    """Map the lesion over one image's square, from each branch's patches."""
    shares = stretched(lesion_shares(network, patches), network.outline_cut.cpu())
    return without_weak_regions(shares.numpy())


def lesion_shares(network: Network, patches: Sequence[Tensor]) -> Tensor:
    """Estimate each pixel's share of lesion. A hybrid's two heads count alike."""
    size, maps = network.branches[0].image_size, []
    for head, grid in zip(network.lesion_heads.values(), patches, strict=True):
        shares = head.lesion_shares(grid[None])[0].cpu()
        stretch = enlargement(len(shares), size)
        maps.append(stretch @ shares @ stretch.T)
    return torch.stack(maps).mean(0).relu()


def stretched(shares: Tensor, cut: Tensor) -> Tensor:
    """Scale a map to its peak or, if that is below the cut, to well under the outline's level."""
    peak = shares.amax((-2, -1), keepdim=True)
    return shares / (peak.clamp(min=_LEAST_PEAK) + 2 * cut * (peak < cut).float())


@cache
def enlargement(side: int, size: int) -> Tensor:
    """Return (size, side): it smooths one axis of a map and stretches it. Exports use it too."""
    smooth = ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), _SMOOTHING, mode="nearest")
    return functional.interpolate(torch.from_numpy(smooth)[None], size, mode="linear")[0].T


def without_weak_regions(shares: np.ndarray) -> np.ndarray:
    """Lower the weak regions of a map to just under the outline's level."""
    regions = ndimage.label(shares > OUTLINE)[0]
    is_strong = np.isin(regions, regions[shares >= SECOND_LESION * shares.max()])
    return np.where(is_strong, shares, shares.clip(max=0.99 * OUTLINE))
