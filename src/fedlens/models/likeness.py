"""An image as a vector of length 1, whose product with a mean of such vectors is its likeness."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedlens.models.measures import MEASURES, STYLE
from fedlens.seeds import generator

_FREQUENCIES, _BANDWIDTH = 128, 2.0
_STYLE_SHARE = 0.15


def vector_width(embedding_width: int) -> int:
    return embedding_width + 2 * _FREQUENCIES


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
