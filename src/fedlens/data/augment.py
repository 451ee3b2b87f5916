"""Finite augmentations. Each has a few numbered views, so activations can be cached exactly."""

import numpy as np

# A view's number means the same in every recipe, so recipes share cache entries.
VIEW_COUNT = {"none": 1, "flip": 2, "dihedral": 8}


def apply_view(pixels: np.ndarray, view: int) -> np.ndarray:
    """View 0 is the image itself; odd views are mirrored; each pair adds a quarter turn."""
    turns, mirrored = divmod(view, 2)
    return np.rot90(pixels[:, ::-1] if mirrored else pixels, turns)
