"""Stronger or weaker haematoxylin and eosin, after Tellez et al. 2018. The strengths are ours."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MOST_SCALE, MOST_SHIFT = 0.25, 0.05
"""Of a stain's amount: a share of it, and an optical density."""


def augment_stain(images: Tensor, seeds: Sequence[int]) -> Tensor:
    changed = []
    for image, seed in zip(images.permute(0, 2, 3, 1).cpu().numpy(), seeds, strict=True):
        scale, shift = np.random.default_rng(seed).uniform(-1, 1, (2, 2))
        changed.append(restain(image, 1 + MOST_SCALE * scale, MOST_SHIFT * shift))
    return torch.from_numpy(np.stack(changed)).permute(0, 3, 1, 2).to(images)


def restain(image: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Change an image's amounts of stain.

    (height, width, 3), from 0 to 1. `scale` and `shift` are for haematoxylin, then eosin.
    """
    # The library's matrices: its rgb2hed drops colour that the stains do not explain.
    from skimage.color import hed_from_rgb, rgb_from_hed

    if not np.ptp(image, axis=2).any():  # A grey image is no slide, and has no stain.
        return image
    amounts = -np.log(image.clip(1 / 255)) @ hed_from_rgb[:, :2]
    added = (amounts * (scale - 1) + shift) @ rgb_from_hed[:2]
    return (image * np.exp(-added)).clip(0, 1)
