"""The OCTA paper's augmentation. It names the steps and the zoom; the other strengths are ours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = np.linspace(0, 1, 256)
_KNOTS = np.linspace(0, 1, 6)
_BLUR_RADIUS = 3


@dataclass(frozen=True)
class Draw:
    """One image's augmentation. The defaults change nothing."""

    turns: int = 0
    zoom: float = 1.0
    noise: float = 0.0
    gamma: float = 1.0
    blur: float = 0.0
    knots: tuple[float, ...] = tuple(_KNOTS)
    """Where the histogram shift moves evenly spaced intensities to."""
    noise_seed: int = 0

    @classmethod
    def from_seed(cls, seed: int) -> "Draw":
        rng = np.random.default_rng(seed)
        chances_and_values = {
            "zoom": (0.5, rng.uniform(0.9, 1.1)),
            "noise": (0.3, rng.uniform(0.005, 0.02)),
            "gamma": (0.3, np.exp(rng.uniform(-0.25, 0.25))),
            "blur": (0.2, rng.uniform(0.5, 1.0)),
            "knots": (0.2, (0, *(_KNOTS[1:-1] + rng.uniform(-0.05, 0.05, len(_KNOTS) - 2)), 1)),
        }
        steps = {k: v for k, (chance, v) in chances_and_values.items() if rng.random() < chance}
        return cls(turns=int(rng.integers(4)), noise_seed=seed, **steps)


def augment_octa(images: Tensor, seeds: Sequence[int]) -> Tensor:
    return apply_draws(images, [Draw.from_seed(seed) for seed in seeds])


def move_as_octa(masks: Tensor, seeds: Sequence[int]) -> Tensor:
    """Apply only the steps that move pixels."""
    return _turn_and_zoom(masks, [Draw.from_seed(seed) for seed in seeds])


def apply_draws(images: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Apply the drawn augmentation.

    An image's result does not depend on its neighbours in the batch.
    """
    images = _turn_and_zoom(images, draws)
    for image, draw in zip(images, draws, strict=True):
        if draw.noise:
            rng = torch.Generator(images.device).manual_seed(draw.noise_seed)
            image += draw.noise * torch.randn(image.shape[1:], generator=rng, device=images.device)
    images = _remap(images, [_LEVELS**draw.gamma for draw in draws])
    images = _blur(images, [draw.blur for draw in draws])
    return _remap(images, [np.interp(_LEVELS, _KNOTS, draw.knots) for draw in draws])


def _turn_and_zoom(images: Tensor, draws: Sequence[Draw]) -> Tensor:
    quarter = np.array([[0, -1], [1, 0]])
    linear = np.stack([np.linalg.matrix_power(quarter, d.turns) / d.zoom for d in draws])
    affine = images.new_tensor(np.pad(linear, ((0, 0), (0, 0), (0, 1))))
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def _remap(images: Tensor, curves: Sequence[np.ndarray]) -> Tensor:
    # By table: a power rounds differently at different places in a batch, and the cache would tell.
    levels = (images.clamp(0, 1) * 255).round().long().flatten(1)
    return images.new_tensor(np.stack(curves)).gather(1, levels).view(images.shape)


def _blur(images: Tensor, sigmas: Sequence[float]) -> Tensor:
    offsets = np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1)
    kernels = np.exp(-0.5 * np.square(offsets / np.maximum(sigmas, 1e-3)[:, None]))
    taps = images.new_tensor(kernels / kernels.sum(axis=1, keepdims=True))[:, :, None, None, None]
    size = images.shape[-1]
    images = functional.pad(images, [_BLUR_RADIUS] * 4, mode="replicate")
    for axis in (2, 3):
        shifted = [
            images.narrow(axis, start, size) * taps[:, start] for start in range(len(offsets))
        ]
        images = sum(shifted[1:], shifted[0])
    return images
