"""A private mean of frozen features, on a scale that no patient has a part in."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch.nn import functional

from fedlens.keystream import Keystream
from fedlens.models.network import Network

_PROBE_GRIDS = (4, 4, 8, 8, 16, 16, 32, 32)


@torch.no_grad()
def public_scale(network: Network) -> np.ndarray:
    """For each feature, its branch's root mean square on a few images of smooth grey noise."""
    size, generator = network.branches[0].image_size, torch.Generator().manual_seed(0)
    grids = (torch.rand(1, 1, side, side, generator=generator) for side in _PROBE_GRIDS)
    probes = torch.cat([functional.interpolate(grid, size, mode="bilinear") for grid in grids])
    probes = probes.expand(-1, 3, -1, -1).to(network.head.weight.device)
    scales = []
    for branch in network.eval().branches:
        features = branch.suffix(branch.prefix(probes))
        scales += [float(features.square().mean(dim=1).median().sqrt()) or 1.0] * branch.width
    return np.array(scales)


def noisy_feature_sum(
    batches: Iterable[np.ndarray],
    scale: np.ndarray,
    frozen: Sequence[slice],
    noise_multiplier: float,
    secret: Keystream,
) -> tuple[np.ndarray, float]:
    """The sum of the scaled features, each clipped to a probe's norm; and the noise's variance."""
    columns = np.r_[tuple(frozen)]
    bound, total = len(columns) ** 0.5, np.zeros(len(scale))
    for batch in batches:
        scaled = batch[:, columns] / scale[columns]
        norms = np.linalg.norm(scaled, axis=1, keepdims=True)
        total[columns] += (scaled * bound / np.maximum(norms, bound)).sum(axis=0)
    total[columns] += noise_multiplier * bound * secret.normal((len(columns),))
    return total, (noise_multiplier * bound) ** 2
