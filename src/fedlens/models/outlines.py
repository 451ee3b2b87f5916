"""A model's maps over an image's own pixels, and how they agree with its true mask."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedlens.data.images.decode import unfit_square
from fedlens.data.images.label_maps import spacing_of
from fedlens.data.images.true_masks import TrueMask
from fedlens.metrics.overlap import overlap
from fedlens.models.lesion_maps import labels_of, without_weak_regions
from fedlens.models.network import Network
from fedlens.params.data import Image as ImageSettings


@torch.no_grad()
def square_maps(network: Network, patches: Sequence[Tensor]) -> list[np.ndarray]:
    """Return (labels, size, size) for each image of a batch, as it is served."""
    return [*map(without_weak_regions, network.eval().maps(patches).float().cpu().numpy())]


def laid_back(
    maps: np.ndarray, size: tuple[int, int], shape: Sequence[int], settings: ImageSettings
) -> np.ndarray:
    """Lay a square's maps over an image of this width and height, on a grid of this shape."""
    planes = (Image.fromarray(unfit_square(plane, *size, settings)) for plane in maps)
    return np.array([one.resize((shape[1], shape[0]), Image.Resampling.BILINEAR) for one in planes])


def drawn_labels(mask: TrueMask, shape: Sequence[int], squares: Iterable[np.ndarray]) -> np.ndarray:
    """Return the model's labels on a true mask's grid, from the maps of each frame."""
    return np.stack([labels_of(laid_back(one, mask.size, shape, mask.settings)) for one in squares])


def overlaps(mask: TrueMask, squares: Iterator[np.ndarray]) -> np.ndarray:
    """Return a case's `OVERLAP` for each label. It takes its frames' maps from `squares`."""
    true, losses = mask.labels, []

    def with_losses() -> Iterator[np.ndarray]:
        for frame, maps in zip(range(len(true)), squares, strict=False):
            losses.append(_soft_overlap(maps, mask.shares(frame, maps.shape[1])))
            yield maps

    drawn = drawn_labels(mask, true.shape[1:], with_losses())
    true, drawn = (true[0], drawn[0]) if len(true) == 1 else (true, drawn)
    spacing, (both, each) = spacing_of(Path(mask.image.path), true.shape), np.sum(losses, axis=0)
    by_label = [overlap(true == n, drawn == n, spacing) for n in range(1, len(both) + 1)]
    return np.column_stack([by_label, 1 - (2 * both + 1) / (each + 1)]).ravel()


def _soft_overlap(maps: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the two sums of each label's soft Dice, which is the loss that is reported."""
    return np.array(
        [(maps.clip(max=1) * shares).sum((1, 2)), (maps.clip(max=1) + shares).sum((1, 2))], float
    )
