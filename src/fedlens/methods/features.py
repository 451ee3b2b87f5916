"""Steps that scale frozen features and weigh classes, each from one sum."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional

from fedlens.federation.site import Site
from fedlens.federation.statistic import WEIGHT, Reply, Size, Statistic, Task
from fedlens.methods.base import Federation, Step
from fedlens.methods.ridge import VARIANCE_FLOOR
from fedlens.models.checkpoint import (
    CLASS_COUNTS,
    FEATURE_MEAN,
    FEATURE_SCALE,
    Arrays,
    Checkpoint,
    feature_settings_in,
)
from fedlens.params.schedule import uses_rings
from fedlens.privacy.noise import Keystream, clipped

if TYPE_CHECKING:
    from fedlens.experiments.run import Run
    from fedlens.federation.private_site import PrivateSite
    from fedlens.models.network import Network

_PROBE_GRIDS = (4, 4, 8, 8, 16, 16, 32, 32)


class FeatureMoments(Statistic):
    name = "moments"
    reveals = "The count, sum and sum of squares of its frozen features; under DP, a noisy sum"

    with_variance: bool = Field(default=True, exclude=True)

    def task(self) -> Task:
        return replace(super().task(), high_precision=self.with_variance)

    def compute(self, site: Site) -> Arrays:
        site.load(self.model)
        first, second = np.zeros(()), np.zeros(())
        for batch in site.engine.features(site.train.images):
            features = batch.cpu().numpy().astype(np.float64)
            features[:, site.engine.network.image_width :] = 0  # Covariates have their own scale.
            first, second = first + features.sum(axis=0), second + np.square(features).sum(axis=0)
        return {WEIGHT: np.array(len(site.train)), "first": first, "second": second}

    def private(self, site: "PrivateSite") -> Reply:
        charge = site.spending.centring
        assert charge

        def answer() -> Arrays:
            levels, network = site.load(self.model).levels, site.engine.network
            secret, count = site.secret(self.position, 0), len(site.units)
            scale = public_scale(network)
            images = [site.train.images[row] for row in site.units.sample(1.0, secret)]
            batches = (batch.cpu().numpy() for batch in site.engine.features(images))
            frozen = network.frozen_columns(levels, uses_rings(site.params))
            total, variance = noisy_feature_sum(
                batches, scale, frozen, charge.noise_multiplier, secret
            )
            sums = {"first": total, "log_scale": np.log(scale) * count, "noise": np.array(variance)}
            return sums | {WEIGHT: np.array(count)}

        return site.charged(self.name, 0, self.model, charge, answer)


class Standardization(Step):
    statistics = (FeatureMoments,)

    def fit(self, federation: Federation) -> Checkpoint:
        settings = feature_settings_in(federation.model.constants)
        request = FeatureMoments(model=settings, with_variance=not self.params.privacy.dp)
        total = federation.sites.sum(request).arrays
        mean, scale = np.zeros(federation.width, np.float32), np.ones(federation.width, np.float32)
        for columns in federation.start.frozen_columns:
            mean[columns], scale[columns] = self._mean_and_scale(total, columns)
        fitted = {FEATURE_MEAN: mean, FEATURE_SCALE: np.where(scale, scale, 1)}
        return replace(federation.model, constants=fitted | settings)

    def describe(self, run: "Run", sites: int) -> str:
        return "Frozen features were standardised over the training images."

    def _mean_and_scale(self, total: Arrays, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        mean = total["first"][columns] / total[WEIGHT]
        variance = (total["second"][columns] / total[WEIGHT] - np.square(mean)).clip(0)
        return mean, np.sqrt(variance + VARIANCE_FLOOR * variance.mean())


class PrivateCentring(Standardization):
    """The sites send a noisy sum and a public scale, and no variance."""

    def describe(self, run: "Run", sites: int) -> str:
        return "Frozen features were centred on a differentially private mean."

    def _mean_and_scale(self, total: Arrays, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        first = total["first"][columns]
        # James and Stein's shrinkage: at small sites, most of this sum is noise.
        shrinkage = max(0, 1 - total["noise"] / np.square(first).mean())
        scale = np.exp(total["log_scale"][columns] / total[WEIGHT]).astype(np.float32)
        return shrinkage * first / total[WEIGHT] * scale, scale


class ClassCounts(Statistic):
    name, size = "count_classes", Size.FEW
    reveals = "Its training images of each class"

    def compute(self, site: Site) -> Arrays:
        return {CLASS_COUNTS: site.class_counts(site.train)}


class ClassBalance(Step):
    statistics = (ClassCounts,)

    def fit(self, federation: Federation) -> Checkpoint:
        federation.sent_along = federation.sites.sum(ClassCounts()).arrays
        return federation.model


@torch.no_grad()
def public_scale(network: "Network") -> np.ndarray:
    """Give each feature its branch's root mean square on a few images of smooth grey noise."""
    size, generator = network.branches[0].image_size, torch.Generator().manual_seed(0)
    grids = (torch.rand(1, 1, side, side, generator=generator) for side in _PROBE_GRIDS)
    probes = torch.cat([functional.interpolate(grid, size, mode="bilinear") for grid in grids])
    probes = probes.expand(-1, 3, -1, -1).to(network.device)
    scales = []
    for branch in network.eval().branches:
        features = branch.suffix(branch.prefix(probes))
        scales += [float(features.square().mean(dim=1).median().sqrt()) or 1.0] * branch.width
    return np.array(scales + [1.0] * network.inputs.width)


def noisy_feature_sum(
    batches: Iterable[np.ndarray],
    scale: np.ndarray,
    frozen: Sequence[slice],
    noise_multiplier: float,
    secret: Keystream,
) -> tuple[np.ndarray, float]:
    """Sum the scaled features, each clipped to a probe's norm, and give the noise's variance."""
    columns = np.r_[tuple(frozen)]
    bound, total = len(columns) ** 0.5, np.zeros(len(scale))
    for batch in batches:
        total[columns] += clipped(batch[:, columns] / scale[columns], bound).sum(axis=0)
    total[columns] += noise_multiplier * bound * secret.normal((len(columns),))
    return total, (noise_multiplier * bound) ** 2
