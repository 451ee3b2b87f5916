"""The closed-form head and the lesion head under differential privacy, each from one noisy sum.

The first follows Mehta et al. 2022, Differentially Private Image Classification from Features. This
is the coordinator's side; `privacy/noisy_sums.py` has a site's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import lapack

from fedlens.models.checkpoint import HEAD_WEIGHT, LESION_HEAD, Arrays, Checkpoint
from fedlens.models.readout import SUBDIVISION
from fedlens.strategies.base import Round
from fedlens.strategies.closed_form import ClosedForm, with_head
from fedlens.strategies.protocol import Report, Sites, Task

ROW_SHARES = (0.88, 0.09, 0.03)
"""Of what an image adds to its class's sum: its features' direction, a count, and their length."""
PRODUCTS_SHARE = 0.35
LONGEST = 2.0
"""As a multiple of the public scale."""
LESION_SHARES = (0.75, 0.22, 0.03)
CONTRAST_BOUND = 0.45
"""As a share of a patch's length."""

# The largest principal component of a frozen backbone's features has about this share of their
# variance. Where noise alone gives more, products would only take budget from the sums.
_LARGEST_COMPONENT = 0.17
_SCALE = 0.4


class NoisyClosedForm(ClosedForm):
    """Linear discriminant analysis, from class means and a covariance that are freed of noise."""

    def __init__(self, options: Any, class_weights: np.ndarray, used: Sequence[slice]) -> None:
        super().__init__(options)
        self._class_weights, self._used = class_weights, used

    def run_round(
        self, sites: Sites, start: Checkpoint, this: Round
    ) -> tuple[Checkpoint, dict[str, Report]]:
        (classes, inputs), used = start.parameters[HEAD_WEIGHT].shape, np.r_[tuple(self._used)]
        width = len(used)
        images, multiplier = _size_and_noise(sites)
        uses_products = _noise_edge(width, images, multiplier) < _LARGEST_COMPONENT
        shapes: dict[str, tuple[int, ...]] = {"sums": (classes, width + 2)}
        shapes |= {"products": (width * (width + 1) // 2,)} if uses_products else {}
        task = this.task("noisy_products", start.arrays, shapes)
        total = sites.sum(replace(task, config=task.config | {"products": int(uses_products)}))
        answered = sites.where(lambda member: member.name in total.reports)
        head, shares = discriminant(total.arrays, *_size_and_noise(answered))

        scale, full = self.options.scale or _SCALE, np.zeros((inputs + 1, classes))
        full[[*used, inputs]] = scale * head
        full[-1] += np.log(shares * self._class_weights)
        self.state = {"scale": np.array(scale), "products": np.array(int(uses_products))}
        return with_head(start, full), total.reports


def discriminant(total: Arrays, units: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """A (width + 1, classes) head without the classes' priors, and those priors.

    `noise` is the multiplier of the sum over all sites.
    """
    classes, width = len(total["sums"]), total["sums"].shape[1] - 2
    deviation = noise / (1 - PRODUCTS_SHARE * ("products" in total)) ** 0.5
    parts = np.split(total["sums"], [width, width + 1], axis=1)
    sums, counts, lengths = (part / own**0.5 for part, own in zip(parts, ROW_SHARES, strict=True))
    variance, counts = deviation**2 / ROW_SHARES[0], counts[:, 0]
    counts = np.maximum(counts + (units - counts.sum()) / classes, max(deviation, 1))
    centre = sums.sum(axis=0) / counts.sum()
    offsets = sums / counts[:, None] - centre
    # James and Stein's shrinkage: a rare class's mean is mostly noise.
    own_noise = variance * (
        (1 / counts - 1 / counts.sum()) ** 2 + (classes - 1) / counts.sum() ** 2
    )
    trust = (1 - own_noise / np.square(offsets).mean(axis=1)).clip(0.05)
    offsets *= trust[:, None]

    precision = _precision(total, centre, units, noise)
    weights = precision @ offsets.T
    distances = np.einsum("cw,wc->c", offsets, weights)
    # The centre has the same noise as the offsets, which would favour the common classes.
    shared_noise = variance / counts.sum() * (1 / counts - classes / counts.sum())
    bias = trust * shared_noise * np.trace(precision) - centre @ weights - distances / 2
    length = np.clip(lengths.sum() / units, 0.02, 1) * LONGEST * width**0.5
    shares = counts / counts.sum()
    return np.vstack([weights / length, bias]) / (shares @ distances), shares


def _precision(total: Arrays, centre: np.ndarray, units: int, noise: float) -> np.ndarray:
    """Only the components that stand out of the noise are whitened."""
    width = len(centre)
    if "products" not in total:
        return np.eye(width)
    moments = lapack.dtpttr(width, total["products"], uplo="L")[0] / units
    found, axes = np.linalg.eigh(moments - np.outer(centre, centre), UPLO="L")
    edge = _noise_edge(width, units, noise)
    variances = np.where(found > edge, (found + np.sqrt((found**2 - edge**2).clip(0))) / 2, 0)
    return axes / (variances + max(0.3 * edge, 1 / width)) @ axes.T


def _noise_edge(width: int, units: int, noise: float) -> float:
    """The largest eigenvalue of the noise on the products, by Wigner's law."""
    return (2 * width / PRODUCTS_SHARE) ** 0.5 * noise / units


def _size_and_noise(sites: Sites) -> tuple[int, float]:
    """Both are public."""
    plans = [reply.report for reply in sites.ask(Task("budget", config={"round": 1})).values()]
    noise = np.linalg.norm([float(plan["noise_multiplier"]) for plan in plans])
    return sum(int(plan["units"]) for plan in plans), float(noise)


def fit_noisy_lesion_heads(sites: Sites, channels: Mapping[str, int]) -> Arrays:
    """Each gives 0 outside lesions and 1 inside, on average; none if the sum is all noise."""
    shapes = {path: (2 * width + 1,) for path, width in channels.items()}
    total = sites.sum(
        Task("noisy_lesion_sums", expects={**shapes, "noise": (), "units": ()})
    ).arrays
    heads: Arrays = {}
    for path, width in channels.items():
        parts = np.split(total[path], [width, 2 * width])
        contrast, rest, count = (p / s**0.5 for p, s in zip(parts, LESION_SHARES, strict=True))
        variance = total["noise"] / LESION_SHARES[0]
        signal = np.square(contrast).sum() - width * variance
        if signal < 4 * (2 * width) ** 0.5 * variance:
            return {}
        lesions = np.clip(count[0], signal**0.5, max(total["units"], signal**0.5))
        weight = contrast * lesions / (signal * CONTRAST_BOUND)
        fitted = (weight / width**0.5, -weight @ rest / total["units"])
        for name, values in zip(LESION_HEAD, fitted, strict=True):
            heads[f"{path}.{name}"] = np.array([values] * SUBDIVISION**2, np.float32)
    return heads
