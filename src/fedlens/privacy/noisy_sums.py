"""A site's sums under the Gaussian mechanism: each image adds a vector of bounded length."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedlens.models.checkpoint import Arrays
from fedlens.models.network import Network
from fedlens.privacy.keystream import Keystream
from fedlens.strategies.noisy_head import (
    CONTRAST_BOUND,
    LESION_SHARES,
    LONGEST,
    PRODUCTS_SHARE,
    ROW_SHARES,
)
from fedlens.strategies.ridge import packed

_PROBE_GRIDS = (4, 4, 8, 8, 16, 16, 32, 32)


@torch.no_grad()
def public_scale(network: Network) -> np.ndarray:
    """For each feature, its branch's root mean square on a few images of smooth grey noise."""
    size, generator = network.branches[0].image_size, torch.Generator().manual_seed(0)
    grids = (torch.rand(1, 1, side, side, generator=generator) for side in _PROBE_GRIDS)
    probes = torch.cat([functional.interpolate(grid, size, mode="bilinear") for grid in grids])
    probes = probes.expand(-1, 3, -1, -1).to(network.device)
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
        total[columns] += _clipped(batch[:, columns] / scale[columns], bound).sum(axis=0)
    total[columns] += noise_multiplier * bound * secret.normal((len(columns),))
    return total, (noise_multiplier * bound) ** 2


def noisy_class_sums(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    with_products: bool,
    noise_multiplier: float,
    secret: Keystream,
) -> Arrays:
    """From centred features. The sums and the products share one release."""
    features, labels = _finite_or_zero(features)[labels >= 0], labels[labels >= 0]
    norms, share = np.linalg.norm(features, axis=1, keepdims=True), PRODUCTS_SHARE * with_products
    directions = features / np.maximum(norms, 1e-12)
    lengths = np.minimum(norms / features.shape[1] ** 0.5 / LONGEST, 1)
    parts = zip((directions, np.ones_like(norms), lengths), ROW_SHARES, strict=True)
    sums = np.eye(classes)[labels].T @ np.hstack([part * own**0.5 for part, own in parts])
    reply = {"sums": sums + noise_multiplier / (1 - share) ** 0.5 * secret.normal(sums.shape)}
    if with_products:
        products = directions.T @ directions
        noise = noise_multiplier / share**0.5 * secret.normal(products.shape)
        reply["products"] = packed(products + (noise + noise.T) / 2)
    return reply


def noisy_lesion_sums(
    channels: Mapping[str, int],
    examples: Iterable[tuple[Sequence[Tensor], Tensor | None]],
    noise_multiplier: float,
    secret: Keystream,
) -> Arrays:
    """For each branch: the lesion's contrast with the rest, that rest, and a count of lesions.

    An example is each branch's patches, and their mask if there is one.
    """
    totals = {path: np.zeros(2 * width + 1) for path, width in channels.items()}
    for patches, mask in examples:
        for total, grid in zip(totals.values(), patches, strict=True):
            inside = torch.zeros(grid.shape[1] ** 2)
            if mask is not None:
                inside = functional.adaptive_avg_pool2d(mask[None], grid.shape[1]).flatten()
            has_lesion = bool(inside.any() and inside.min() < 1)
            weights = (
                torch.stack([inside, 1 - inside]) if has_lesion else torch.ones(2, len(inside))
            )
            means = weights / weights.sum(1, keepdim=True) @ grid.flatten(1).cpu().T
            # Patches are normalised, so none is longer than this root.
            lesion, rest = means.numpy() / len(grid) ** 0.5
            parts = ((lesion - rest) / CONTRAST_BOUND, rest, np.array([float(has_lesion)]))
            shared = zip(parts, LESION_SHARES, strict=True)
            total += np.concatenate([_clipped(part[None], 1)[0] * s**0.5 for part, s in shared])
    deviation = noise_multiplier * len(totals) ** 0.5
    noisy = {path: total + deviation * secret.normal(total.shape) for path, total in totals.items()}
    return noisy | {"noise": np.array(deviation**2)}


def _finite_or_zero(rows: np.ndarray) -> np.ndarray:
    """An error would tell of that one image."""
    return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows, 0).astype(np.float64)


def _clipped(rows: np.ndarray, bound: float) -> np.ndarray:
    rows = _finite_or_zero(rows)
    return rows * bound / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), bound)
