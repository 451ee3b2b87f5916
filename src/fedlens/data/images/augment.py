"""Preprocessing and augmentation of a batch, on its device.

A view is a number. Those below 8 are the flips and quarter turns, and mean the same in every
recipe, so recipes share cache entries. Each higher one is a draw of the OCTA paper's recipe that
the image's content and the number decide.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlens.data.images.augment_octa import augment_octa, move_as_octa
from fedlens.data.images.masks import fitted_mask
from fedlens.data.images.store import ImageRef, image_refs
from fedlens.params.data import Augment, Image
from fedlens.seeds import derive_seed

View = tuple[ImageRef, int]

# Raise this when a change to a recipe changes any pixel.
AUGMENT_VERSION = 1
FIRST_DRAWN_VIEW = 8
FIRST_FRESH_VIEW = 2**32
"""Views from here on are never drawn twice, so they are not cached."""

_FINITE_VIEWS = {"none": 1, "flip": 2, "dihedral": 8}


def view_numbers(settings: Augment) -> range:
    """Those that training draws from."""
    if not settings.continuous:
        return range(_FINITE_VIEWS[settings.recipe])
    if settings.views == "fresh":
        return range(FIRST_FRESH_VIEW, 2**62)
    return range(FIRST_DRAWN_VIEW, FIRST_DRAWN_VIEW + settings.views)


def to_input(pixels: Sequence[np.ndarray], settings: Image, device: torch.device) -> Tensor:
    """uint8 (size, size, 3) images as the network's input: (N, 3, size, size), from 0 to 1."""
    images = torch.from_numpy(np.stack(pixels)).to(device).permute(0, 3, 1, 2).float()
    if settings.intensity == "none":
        return images / 255
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=1)


def apply_views(images: Tensor, views: Sequence[View], of_masks: bool = False) -> Tensor:
    """In place. Odd views are mirrored, and each pair adds a quarter turn."""
    numbers = np.array([number for _, number in views])
    for number in np.unique(numbers[(numbers > 0) & (numbers < FIRST_DRAWN_VIEW)]).tolist():
        rows = np.flatnonzero(numbers == number).tolist()
        turns, mirrored = divmod(number, 2)
        images[rows] = (images[rows].flip(3) if mirrored else images[rows]).rot90(turns, (2, 3))
    if rows := np.flatnonzero(numbers >= FIRST_DRAWN_VIEW).tolist():
        seeds = [derive_seed(views[row][0].key, views[row][1]) for row in rows]
        images[rows] = (move_as_octa if of_masks else augment_octa)(images[rows], seeds)
    return images


def masks_in_views(rows: pd.DataFrame, settings: Image, numbers: range) -> Iterator[Tensor]:
    """Each row's mask in each of these views, as (size, size)."""
    for image, (_, row) in zip(image_refs(rows), rows.iterrows(), strict=True):
        copies = torch.from_numpy(fitted_mask(row, settings)).repeat(len(numbers), 1, 1, 1)
        yield from apply_views(copies, [(image, number) for number in numbers], of_masks=True)[:, 0]
