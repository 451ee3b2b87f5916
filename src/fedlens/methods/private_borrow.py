"""`borrow` under differential privacy: only the head that a site lends has noise.

That head comes from noisy full-batch gradient descent at the site, and is sent once. A site's own
head is solved for as in `own_model.py`, without noise, and stays there.
"""

from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from scipy.special import expit, logit, softmax

from fedlens.data.images.augment import masks_in_views
from fedlens.federation.site import Site
from fedlens.federation.statistic import REMEMBERS, Cost, Reply, Size, Statistic
from fedlens.methods.base import Federation
from fedlens.methods.borrow import HEADS, SUPPORT, Borrow
from fedlens.methods.closed_form import untuned_scale
from fedlens.methods.features import public_scale
from fedlens.methods.own_model import Borrowed, solve_own_head
from fedlens.models.checkpoint import Arrays, Checkpoint
from fedlens.privacy.noise import Keystream, finite_or_zero
from fedlens.targets.target import Target

if TYPE_CHECKING:
    from fedlens.experiments.run import Run
    from fedlens.federation.private_site import PrivateSite

STEPS = 30
SHARES = {"centre": 0.07, "length": 0.01, "targets": 0.02, "steps": 0.9}
"""Of the head's budget, in 1 / noise². The last is divided among the steps."""
_CLIP, _RATE, _MOMENTUM, _LAST_STEPS = 0.3, 8.0, 0.5, 5
_BIAS, _COVARIATES = 0.2, 0.15
"""The scales of these inputs, beside image features of about unit length."""
_WIDEST_RATIO, _LEAST_SPREAD = 4.0, 0.15
# Where a class's patients over the noise come to this, its rate, and the trust in it, are halved.
_HALF_RATE, _HALF_TRUST = 60, 30
_SENT = "noisy-head"


class NoisyFit(NamedTuple):
    head: np.ndarray
    """It gives logits."""
    support: np.ndarray
    """For each class, its signal over its noise, squared. At 1, half of it is trusted."""


class NoisyHead(Statistic):
    name, size, high_precision = "noisy_head", Size.NOISY, True
    reveals = (
        "A linear classifier that was trained with noise, and a noisy measure of how common each "
        "class is"
    )

    def private(self, site: "PrivateSite") -> Reply:
        charge = site.round_charge(1)

        def answer() -> Arrays:
            features, used = _features_to_lend(site, self.model)
            network, secret = site.engine.network, site.secret(self.position, 1)
            scale, images = public_scale(network)[used], (used < network.image_width).sum()
            scaled = features[:, used] / scale
            fit = noisy_descent(
                scaled[:, :images],
                scaled[:, images:],
                site.target.as_outputs(site.train.labels),
                site.units.of_image,
                site.target,
                charge.noise_multiplier,
                secret,
            )
            head = np.zeros((features.shape[1] + 1, len(site.classes)))
            head[[*used, -1]] = fit.head / np.append(scale, 1)[:, None]
            return {HEADS: head * fit.support, SUPPORT: fit.support}

        reply = site.charged(self.name, 1, self.model, charge, answer)
        site.memory.keep_named(_SENT, reply.arrays)
        return reply


class BorrowNoisyHeads(Statistic):
    name, size, cost, summed = "borrow_noisy", Size.FEW, Cost.BY_POLICY, False
    reveals = (
        "Nothing. It is sent the total of the noisy heads, and solves for a model of its own, "
        "which has no noise and stays there"
    )
    round: int
    total: np.ndarray
    support: np.ndarray

    def compute(self, site: Site) -> Reply:
        sent = site.memory.recall_named(_SENT)
        support = (self.support - sent[SUPPORT]).clip(0)
        others = (self.total - sent[HEADS]) / support.clip(1e-9) / untuned_scale(site.target)
        has_others = support.max() > 1e-9
        borrowed = Borrowed({"": others[None]} if has_others else {}, support / (support + 1))
        solve_own_head(site, self.model, borrowed, self.round)
        spent = cast("PrivateSite", site).account()["epsilon"]  # By now it has sent all.
        return Reply(report={REMEMBERS: 1, "epsilon": spent})


class PrivateBorrow(Borrow):
    statistics = (NoisyHead, BorrowNoisyHeads)

    def announce(self, federation: Federation) -> None:
        federation.sites.expect(NoisyHead())

    def fit(self, federation: Federation) -> Checkpoint:
        total = federation.sites.sum(NoisyHead())
        federation.reports = total.reports
        heads, support = total.arrays[HEADS], total.arrays[SUPPORT]
        model = federation.with_head(heads / support)
        request = BorrowNoisyHeads(
            model=federation.arrays, round=federation.round, total=heads, support=support
        )
        self._ask_for_own_heads(federation, request, model)
        return model

    def for_later_sites(self) -> Arrays:
        return {}

    def describe(self, run: "Run", sites: int) -> str:
        return (
            f"Each site trained a linear head by {STEPS} steps of noisy full-batch gradient "
            "descent, with each patient's gradient clipped, and lent it once. The shared head was "
            "their mean, weighted by signal over noise. Each site then fitted its own head by "
            "ridge regression, without noise, starting from multiples of the others' mean head, "
            "and blended the fits by their errors on each training group when that was left out. "
            "Those own heads carry no privacy guarantee."
        )


def _features_to_lend(site: Site, model: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Return the training images' features, and the columns that the lent head is to use.

    Those are the lesion's, if there are any, since further ones add more noise than signal. They
    are pooled by the true masks, so that no lesion head without noise has a part in them.
    """
    rows, network = site.split("train"), site.engine.network
    features, levels = site.raw_data(model, rows).features, site.load(model).levels
    columns = np.arange(features.shape[1])
    if not network.lesion_channels or not network.image_width:
        return features, columns
    without_rings = np.r_[*network.frozen_columns(levels, rings=False)]
    inside = without_rings[network.feature_kinds["lesion"][without_rings]]
    covariates, has_mask = (
        columns[network.image_width :],
        np.flatnonzero(rows["masks"].notna()).tolist(),
    )
    masks = masks_in_views(rows.iloc[has_mask], site.params.data.image, range(1))
    grids = site.engine.patches([(site.train.images[row], 0) for row in has_mask])
    for row, patches, mask in zip(has_mask, grids, masks, strict=True):
        features[row, inside] = torch.cat([_mean_inside(grid.cpu(), mask) for grid in patches])
    return features, np.append(inside, covariates)


def _mean_inside(grid: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Weigh the patches as `Readout.weights` does. An empty mask gives the whole image's mean."""
    shares = torch.nn.functional.adaptive_avg_pool2d(mask[None], grid.shape[1]).flatten()
    weights = shares.clamp(min=1e-4) ** 3
    return grid.flatten(1) @ (weights / weights.sum())


def unit_count(units: np.ndarray) -> int:
    """Return the number of training units, which is public."""
    return int(units.max()) + 1


def noisy_mean(
    total: np.ndarray, share: float, count: int, noise_multiplier: float, secret: Keystream
) -> np.ndarray:
    """Release a sum that one unit moves by 1 at most, for this share of the budget."""
    return (total + noise_multiplier / share**0.5 * secret.normal(total.shape)) / count


def noisy_descent(
    features: np.ndarray,
    covariates: np.ndarray,
    targets: np.ndarray,
    units: np.ndarray,
    target: Target,
    noise_multiplier: float,
    secret: Keystream,
) -> NoisyFit:
    """Fit a head that is as private as one Gaussian release with this noise multiplier.

    Each of its sums gives a unit the mean of its images' terms, each of at most unit length.
    """
    weights, count = 1 / np.bincount(units)[units], unit_count(units)

    def release(total: np.ndarray, share: float) -> np.ndarray:
        return noisy_mean(total, share, count, noise_multiplier, secret)

    features, width = finite_or_zero(features), features.shape[1]
    lengths = np.linalg.norm(features, axis=1).clip(1e-12)
    directions = features / lengths[:, None]
    centre = release(weights @ directions, SHARES["centre"])
    # James and Stein's shrinkage: at small sites, most of this mean is noise.
    noise = width * noise_multiplier**2 / SHARES["centre"] / count**2
    signal = float(np.clip(centre @ centre - noise, 0, 1 - _LEAST_SPREAD**2))
    centre, spread = centre * signal / (signal + noise), (1 - signal) ** 0.5
    ratios = np.log(lengths / max(width, 1) ** 0.5) / np.log(_WIDEST_RATIO)
    ratio = release(np.array(weights @ ratios.clip(-1, 1)), SHARES["length"])
    length = max(width, 1) ** 0.5 * _WIDEST_RATIO ** ratio.clip(-1, 1)

    is_number, known = target.kind == "number", ~np.isnan(targets)
    if is_number:  # It is standardised already.
        wanted, start, variances = targets, np.zeros(1), np.full(1, 0.25)
    else:
        wanted = np.nan_to_num(targets > 0).astype(float)
        known &= wanted.any(axis=1, keepdims=True) | (not target.is_exclusive)
        bound = 1 if target.is_exclusive else len(target.classes) ** 0.5
        shares = bound * release(weights @ wanted / bound, SHARES["targets"])
        shares = shares.clip(least := min(0.5 / count + 0.003, 0.25), 1 - least)
        start = np.log(shares) if target.is_exclusive else logit(shares)
        variances = shares * (1 - shares)
    strength = count * variances / noise_multiplier
    rates = _RATE / variances * strength / (strength + _HALF_RATE)
    # Of a softmax, two logits move apart at once. A number's errors are twice a probability's.
    rates /= 2 if target.is_exclusive or is_number else 1

    inputs = np.column_stack(
        [
            (directions - centre) / spread,
            _COVARIATES * finite_or_zero(covariates),
            np.full(len(features), _BIAS),
        ]
    )
    norms = np.linalg.norm(inputs, axis=1)
    head, velocity, heads = *np.zeros((2, inputs.shape[1], len(start))), []
    for _ in range(STEPS):
        logits = inputs @ head + start
        if is_number:
            errors = (logits - wanted) / 2
        else:
            errors = (softmax(logits, axis=1) if target.is_exclusive else expit(logits)) - wanted
        errors = np.where(known, errors, 0)
        errors /= np.maximum(np.linalg.norm(errors, axis=1) * norms, _CLIP)[:, None]
        gradient = release(inputs.T @ (errors * weights[:, None]), SHARES["steps"] / STEPS)
        velocity = _MOMENTUM * velocity + _CLIP * gradient
        heads.append(head := head - rates * velocity)

    on_images, on_covariates, bias = np.split(np.mean(heads[-_LAST_STEPS:], axis=0), [width, -1])
    bias = _BIAS * bias + start - centre @ on_images / spread
    head = np.vstack([on_images / spread / length, _COVARIATES * on_covariates, bias])
    if target.is_exclusive:
        head -= head.mean(axis=1, keepdims=True)
    return NoisyFit(head, np.square(strength / _HALF_TRUST))
