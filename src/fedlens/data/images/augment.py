"""Preprocessing and augmentation of a batch, on its device.

A view is a number. Those below 8 are the flips and quarter turns, and mean the same in every
recipe, so recipes share cache entries. Each higher one belongs to one recipe, and is a draw that
the image's content and the number decide.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlens.data.images.augment_octa import augment_octa, move_as_octa
from fedlens.data.images.augment_stain import augment_stain
from fedlens.data.images.masks import fitted_mask
from fedlens.data.images.store import ImageRef, image_refs
from fedlens.params.data import Augment, Image
from fedlens.seeds import derive_seed

AugmentedImage = tuple[ImageRef, int]

# Raise this when a change to a recipe changes any pixel.
AUGMENT_VERSION = 1
FIRST_DRAWN_VIEW = 8
FIRST_FRESH_VIEW = 2**32
"""Views from here on are never drawn twice, so they are not cached."""

_FINITE_VIEWS = {"none": 1, "flip": 2, "dihedral": 8}
_CACHED_VIEWS = {"octa": range(FIRST_DRAWN_VIEW, 2**11), "stain": range(2**11, 2**12)}
_FRESH_VIEWS = {"octa": range(FIRST_FRESH_VIEW, 2**62), "stain": range(2**62, 2**63 - 1)}


def view_numbers(settings: Augment) -> range:
    """Return those that training draws from."""
    if not settings.continuous:
        return range(_FINITE_VIEWS[settings.recipe])
    if settings.views == "fresh":
        return _FRESH_VIEWS[settings.recipe]
    return _CACHED_VIEWS[settings.recipe][: settings.views]


def to_input(pixels: Sequence[np.ndarray], settings: Image, device: torch.device) -> Tensor:
    """uint8 (size, size, 3) images as the network's input: (N, 3, size, size), from 0 to 1."""
    images = torch.from_numpy(np.stack(pixels)).to(device).permute(0, 3, 1, 2).float()
    if settings.intensity == "none":
        return images / 255
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=1)


def apply_views(images: Tensor, views: Sequence[AugmentedImage], of_masks: bool = False) -> Tensor:
    """Mirror the odd views and add a quarter turn for each pair, in place."""
    octa, stain = (_rows_of(recipe, views) for recipe in ("octa", "stain"))
    moves = np.array([number % FIRST_DRAWN_VIEW for _, number in views])
    moves[octa] = 0
    for number in np.unique(moves[moves > 0]).tolist():
        rows = np.flatnonzero(moves == number).tolist()
        turns, mirrored = divmod(number, 2)
        images[rows] = (images[rows].flip(3) if mirrored else images[rows]).rot90(turns, (2, 3))
    if octa:
        images[octa] = (move_as_octa if of_masks else augment_octa)(
            images[octa], _seeds(views, octa)
        )
    if stain and not of_masks:
        images[stain] = augment_stain(images[stain], _seeds(views, stain))
    return images


def _rows_of(recipe: str, views: Sequence[AugmentedImage]) -> list[int]:
    cached, fresh = _CACHED_VIEWS[recipe], _FRESH_VIEWS[recipe]
    return [row for row, (_, number) in enumerate(views) if number in cached or number in fresh]


def _seeds(views: Sequence[AugmentedImage], rows: Sequence[int]) -> list[int]:
    return [derive_seed(views[row][0].key, views[row][1]) for row in rows]


def masks_in_views(rows: pd.DataFrame, settings: Image, numbers: range) -> Iterator[Tensor]:
    """Yield each row's mask in each of these views, as (size, size)."""
    for image, row in zip(image_refs(rows), rows.itertuples(), strict=True):
        copies = torch.from_numpy(fitted_mask(row, settings)).repeat(len(numbers), 1, 1, 1)
        yield from apply_views(copies, [(image, number) for number in numbers], of_masks=True)[:, 0]
