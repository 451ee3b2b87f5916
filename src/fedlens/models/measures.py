"""An image's quality, colour and texture, measured from its pixels without any model."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedlens.data.images.vectors import is_packed
from fedlens.seeds import generator

# Raise this when a change here changes a measure.
MEASURES_VERSION = 2
_SCALES = 5
APPEARANCE = 3 + 8 + 6 * _SCALES
"""The first measures: the logs of brightness, headroom and detail, then colour and texture."""
MEASURES = APPEARANCE + 1
"""The last is the log of sharpness, in the direction that has least."""
STYLE = [2, 3, 4, 5, *range(11, APPEARANCE, 3)]
"""Detail, mean colour, contrast and grey texture: those that a faint tint leaves alike."""
# Steps down and right, at eight angles.
_DIRECTIONS = ((0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2))
# Fainter colour than this share of the brightness comes from compression.
_FLOORS = (5e-4, 1e-3, 1e-3)


def measure(pixels: Tensor) -> Tensor:
    """Return (N, MEASURES) from (N, 3, size, size) of 0 to 255."""
    small = functional.avg_pool2d(pixels, max(1, round(pixels.shape[-1] / 112)))
    # Brightness, red against green, and yellow against blue.
    mixture = pixels.new_tensor([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]])
    planes = functional.conv2d(small, mixture[:, :, None, None])
    level = planes[:, :1].mean((2, 3))
    planes = planes / (level[:, :, None, None] + 1)
    means, floors = planes.mean((2, 3)), pixels.new_tensor(_FLOORS)
    centred = planes - means[:, :, None, None]
    deviations = _root_mean_square(centred) + 10 * floors
    with_brightness = (centred * centred[:, :1]).mean((2, 3)) / deviations / deviations[:, :1]
    laplacian = pixels.new_tensor([[[[0, -1, 0], [-1, 4, -1], [0, -1, 0]]]] * 3) / 8
    details, texture, sharpness = [], [], _least_sharpness(planes[:, :1])
    for _ in range(_SCALES):
        edges = functional.conv2d(planes, laplacian, groups=3)
        details.append(_root_mean_square(edges))
        texture += [(details[-1] + floors).log(), (edges.abs().mean((2, 3)) + floors).log()]
        planes = functional.avg_pool2d(planes, 2) if planes.shape[-1] >= 8 else planes
    # Fine detail against coarse, so that it does not depend on contrast.
    detail = (details[0][:, :1] + 1e-5) / (details[2][:, :1] + 2e-4)
    quality = torch.cat([level + 1, 256 - level, detail], dim=1).log()
    colour = [means[:, 1:] * 3, deviations.log(), with_brightness]
    return torch.cat([quality, *colour, *texture, sharpness.log()], dim=1)


def measure_squares(squares: Sequence[np.ndarray]) -> Tensor:
    if is_packed(squares[0]):  # Given features have no brightness or sharpness to judge.
        return torch.zeros(len(squares), MEASURES)
    return measure(torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2).float())


def _least_sharpness(grey: Tensor) -> Tensor:
    """Compare fine with coarse detail in each direction, and take the lowest ratio: (N, 1).

    A shaken photo is blurred along the motion alone, and keeps the edges that run along it.
    """
    kernels = np.zeros((len(_DIRECTIONS), 1, 5, 5))
    for kernel, (down, right) in zip(kernels, _DIRECTIONS, strict=True):
        places = (0, [2 - down, 2, 2 + down], [2 - right, 2, 2 + right])
        kernel[places] = np.array([-1, 2, -1]) / np.hypot(down, right)
    fine, coarse = (
        _root_mean_square(functional.conv2d(plane, grey.new_tensor(kernels)) / 8)
        for plane in (grey, functional.avg_pool2d(grey, min(4, grey.shape[-1] // 8)))
    )
    # A long motion takes its direction's coarse detail too, so that of all directions counts half.
    usual = (coarse + coarse.mean(1, keepdim=True)) / 2
    return ((fine + 1e-5) / (usual + 2e-4)).amin(1, keepdim=True)


def _root_mean_square(planes: Tensor) -> Tensor:
    large = planes * 16  # Small squares would vanish in float16.
    return (large * large).mean((2, 3)).sqrt() / 16


_FREQUENCIES, _BANDWIDTH = 128, 2.0
_STYLE_SHARE = 0.15


def unit_vectors(measures: Tensor, embedding: Tensor) -> Tensor:
    """Join the embedding's direction with random Fourier features of colour and texture.

    A backbone forgets much of those. The product of two images' Fourier features is a Gaussian
    kernel of their measures (Rahimi and Recht 2007).
    """
    phases = functional.linear(measures, measures.new_tensor(_frequencies()))
    style = torch.cat([phases.cos(), phases.sin()], dim=1) * (_STYLE_SHARE / _FREQUENCIES) ** 0.5
    length = ((1 - _STYLE_SHARE) / embedding.shape[1]) ** 0.5
    return torch.cat([directions(embedding) * length, style], dim=1)


def directions(features: Tensor) -> Tensor:
    """Scale each row to a mean square of 1, since its length varies much and says little."""
    small = features / (features.abs().amax(1, keepdim=True) + 1e-4)  # No overflow in float16.
    return small / ((small * small).mean(1, keepdim=True).sqrt() + 1e-4)


@cache
def _frequencies() -> np.ndarray:
    """Draw them alike everywhere. Stored limits depend on them."""
    frequencies = np.zeros((_FREQUENCIES, MEASURES), np.float32)
    frequencies[:, STYLE] = generator("likeness").normal(size=(_FREQUENCIES, len(STYLE)))
    return frequencies / _BANDWIDTH
