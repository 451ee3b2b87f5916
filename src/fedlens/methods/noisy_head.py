"""The closed-form head under differential privacy, from one noisy sum.

It follows Mehta et al. 2022, Differentially Private Image Classification from Features.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.linalg import lapack

from fedlens.federation.sites import Sites
from fedlens.federation.statistic import Reply, Size, Statistic
from fedlens.methods.base import Budget, Federation, Method
from fedlens.methods.ridge import packed
from fedlens.models.checkpoint import Arrays, Checkpoint, head_inputs
from fedlens.params.schedule import uses_rings
from fedlens.privacy.noise import Keystream, finite_or_zero

if TYPE_CHECKING:
    from fedlens.experiments.run import Run
    from fedlens.federation.private_site import PrivateSite

ROW_SHARES = (0.88, 0.09, 0.03)
"""Of what an image adds to its class's sum: its features' direction, a count, and their length."""
PRODUCTS_SHARE = 0.35
LONGEST = 2.0
"""As a multiple of the public scale."""
# The largest principal component of a frozen backbone's features has about this share of their
# variance. Where noise alone gives more, products would only take budget from the sums.
_LARGEST_COMPONENT = 0.17
_SCALE = 0.4


class NoisyClassSums(Statistic):
    name, size = "noisy_products", Size.NOISY
    reveals = (
        "For each class, a noisy count and a noisy sum of its features; and, where the noise is "
        "small, noisy products of those features"
    )

    with_products: bool

    def private(self, site: "PrivateSite") -> Reply:
        charge = site.round_charge(1)

        def answer() -> Arrays:
            levels, network = site.load(self.model).levels, site.engine.network
            frozen, width = (
                network.frozen_columns(levels, uses_rings(site.params)),
                network.image_width,
            )
            used = np.r_[*frozen, width : width + network.inputs.width]
            rows = site.units.sample(1.0, secret := site.secret(self.position, 1))
            features = site.engine.features([site.train.images[row] for row in rows])
            inputs = head_inputs(torch.cat(list(features)).cpu().numpy(), self.model)[:, used]
            labelled = (inputs, site.train.labels[rows], len(site.classes))
            return noisy_class_sums(*labelled, self.with_products, charge.noise_multiplier, secret)

        given = self.model | {"products": np.array(self.with_products)}
        return site.charged(self.name, 1, given, charge, answer)


class NoisyClosedForm(Method):
    """Linear discriminant analysis, from class means and a covariance that are freed of noise."""

    statistics = (Budget, NoisyClassSums)

    def fit(self, federation: Federation) -> Checkpoint:
        train, start, width = self.params.train, federation.start, federation.width
        used = np.r_[*start.frozen_columns, width - start.covariates : width]
        edge = _noise_edge(len(used), *_size_and_noise(federation.sites))
        total = federation.sum(NoisyClassSums(with_products=edge < _LARGEST_COMPONENT))
        head, shares = discriminant(total, *_size_and_noise(federation.answered))

        given = train.class_weights if isinstance(train.class_weights, dict) else {}
        scale = train.closed_form.scale or _SCALE
        full = np.zeros((federation.width + 1, len(federation.classes)))
        full[[*used, federation.width]] = scale * head
        full[-1] += np.log(shares * [given.get(name, 1) for name in federation.classes])
        self.state = {"scale": np.array(scale), "products": np.array(int("products" in total))}
        return federation.with_head(full)

    def describe(self, run: "Run", sites: int) -> str:
        sentence = "The head was a linear discriminant, from each class's noisy feature sum"
        if run.metrics.get("closed_form/products"):
            sentence += ", and from noisy products of features"
        return f"{sentence}."


def noisy_class_sums(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    with_products: bool,
    noise_multiplier: float,
    secret: Keystream,
) -> Arrays:
    """Sum centred features by class. The sums and the products share one release."""
    features, labels = finite_or_zero(features)[labels >= 0], labels[labels >= 0]
    norms, share = np.linalg.norm(features, axis=1, keepdims=True), PRODUCTS_SHARE * with_products
    directions = features / np.maximum(norms, 1e-12)
    lengths = np.minimum(norms / features.shape[1] ** 0.5 / LONGEST, 1)
    parts = zip((directions, np.ones_like(norms), lengths), ROW_SHARES, strict=True)
    sums = np.eye(classes)[labels].T @ np.hstack([part * fraction**0.5 for part, fraction in parts])
    reply = {"sums": sums + noise_multiplier / (1 - share) ** 0.5 * secret.normal(sums.shape)}
    if with_products:
        products = directions.T @ directions
        noise = noise_multiplier / share**0.5 * secret.normal(products.shape)
        reply["products"] = packed(products + (noise + noise.T) / 2)
    return reply


def discriminant(total: Arrays, units: int, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a (width + 1, classes) head without the classes' priors, and those priors.

    `noise` is the multiplier of the sum over all sites.
    """
    classes, width = len(total["sums"]), total["sums"].shape[1] - 2
    deviation = noise / (1 - PRODUCTS_SHARE * ("products" in total)) ** 0.5
    parts = np.split(total["sums"], [width, width + 1], axis=1)
    sums, counts, lengths = (
        part / fraction**0.5 for part, fraction in zip(parts, ROW_SHARES, strict=True)
    )
    variance, counts = deviation**2 / ROW_SHARES[0], counts[:, 0]
    counts = np.maximum(counts + (units - counts.sum()) / classes, max(deviation, 1))
    centre = sums.sum(axis=0) / counts.sum()
    offsets = sums / counts[:, None] - centre
    # James and Stein's shrinkage: a rare class's mean is mostly noise.
    own_noise = variance * (
        (1 / counts - 1 / counts.sum()) ** 2 + (classes - 1) / counts.sum() ** 2
    )
    shrinkage = (1 - own_noise / np.square(offsets).mean(axis=1)).clip(0.05)
    offsets *= shrinkage[:, None]

    precision = _precision(total, centre, units, noise)
    weights = precision @ offsets.T
    distances = np.einsum("cw,wc->c", offsets, weights)
    # The centre has the same noise as the offsets, which would favour the common classes.
    shared_noise = variance / counts.sum() * (1 / counts - classes / counts.sum())
    bias = shrinkage * shared_noise * np.trace(precision) - centre @ weights - distances / 2
    length = np.clip(lengths.sum() / units, 0.02, 1) * LONGEST * width**0.5
    shares = counts / counts.sum()
    return np.vstack([weights / length, bias]) / (shares @ distances), shares


def _precision(total: Arrays, centre: np.ndarray, units: int, noise: float) -> np.ndarray:
    """Invert the covariance in those components that stand out of the noise."""
    width = len(centre)
    if "products" not in total:
        return np.eye(width)
    moments = lapack.dtpttr(width, total["products"], uplo="L")[0] / units
    eigenvalues, axes = np.linalg.eigh(moments - np.outer(centre, centre), UPLO="L")
    edge = _noise_edge(width, units, noise)
    variances = np.where(
        eigenvalues > edge, (eigenvalues + np.sqrt((eigenvalues**2 - edge**2).clip(0))) / 2, 0
    )
    return axes / (variances + max(0.3 * edge, 1 / width)) @ axes.T


def _noise_edge(width: int, units: int, noise: float) -> float:
    """Return the largest eigenvalue of the noise on the products, by Wigner's law."""
    return (2 * width / PRODUCTS_SHARE) ** 0.5 * noise / units


def _size_and_noise(sites: Sites) -> tuple[int, float]:
    """Return the sites' units and the noise multiplier of their sum. Both are public."""
    plans = [reply.report for reply in sites.ask(Budget(round=1)).values()]
    noise = np.linalg.norm([float(plan["noise_multiplier"]) for plan in plans])
    return sum(int(plan["units"]) for plan in plans), float(noise)
