"""Three ways to fit the lesion head in one sum: from Gram matrices, from heads, or under DP."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from fedlens.data.images.augment import masks_in_views
from fedlens.data.images.store import image_refs
from fedlens.errors import DataError
from fedlens.federation.site import Site, noise_secret
from fedlens.federation.statistic import Reply, Size, Statistic
from fedlens.methods.base import Federation, Method, Step
from fedlens.methods.lesion.masked_images import MaskedImages
from fedlens.methods.lesion.ridge import MASKS, outline_cut, solve_lesion_heads
from fedlens.models.checkpoint import LESION_HEAD, Arrays, Checkpoint, lesion_heads_in
from fedlens.models.readout import SUBDIVISION
from fedlens.params import Params
from fedlens.privacy.noise import Keystream, clipped
from fedlens.storage.columns import MASK_LABELS

if TYPE_CHECKING:
    from fedlens.experiments.run import Run
    from fedlens.federation.private_site import PrivateSite

LESION_SHARES = (0.75, 0.22, 0.03)
CONTRAST_BOUND = 0.45
"""As a share of a patch's length."""


class LesionProducts(Statistic):
    name, size, reads_masks, high_precision = "lesion_products", Size.GRAM, True, True
    reveals = (
        "Its number of masks, and sums of products of patch features and masks, which give the "
        "mean features inside and outside its lesions. Zeros, if few of its groups have a mask"
    )

    def compute(self, site: Site) -> Arrays:
        return MaskedImages.of(site, {}).products()


class LesionHeads(Statistic):
    name, size, reads_masks, high_precision = "lesion_heads", Size.NOISY, True, True
    reveals = (
        "Its number of masks, and its own lesion head. Zeros, if few of its groups have a mask"
    )

    def compute(self, site: Site) -> Arrays:
        images = MaskedImages.of(site, {})
        # Heads of the same images for other labels must not have the same noise.
        problem = [site.classes, *sorted(images.rows[MASK_LABELS])] if site.params.segments else []
        heads = images.noisy_heads(noise_secret(site.with_masks, *problem))
        masks, outputs = len(images.frames) if heads else 0, images.labels * SUBDIVISION**2
        sums = {MASKS: np.array(masks)}
        for path, width in site.engine.network.lesion_channels.items():
            for name, shape in zip(LESION_HEAD, ((outputs, width), (outputs,)), strict=True):
                key = f"{path}.{name}"
                sums[key] = heads.get(key, 0) * np.full(shape, masks, float)
        return sums


class HealthyPeaks(Statistic):
    name, size, reads_masks, high_precision = "healthy_peaks", Size.FEW, True, True
    reveals = (
        "The count, mean and spread of the lesion map's peak in its images with an empty mask. "
        "Zeros, if few of its groups have one"
    )

    def compute(self, site: Site) -> Arrays:
        return {"peaks": MaskedImages.of(site, self.model).healthy_peaks(site.min_count)}


class NoisyLesionSums(Statistic):
    name, size = "noisy_lesion_sums", Size.NOISY
    reveals = (
        "A noisy average of how its lesions differ from the tissue around them, and of that "
        "tissue, with a noisy count of the lesions"
    )

    def private(self, site: "PrivateSite") -> Reply:
        charge = site.spending.lesion
        assert charge

        def answer() -> Arrays:
            site.load({})
            secret = site.secret(self.position, -1)
            rows = site.split("train").iloc[site.units.sample(1.0, secret)]
            has_mask = rows["masks"].notna()
            rows = pd.concat([rows[has_mask], rows[~has_mask]])
            masks = masks_in_views(rows[: has_mask.sum()], site.params.data.image, range(1))
            patches = site.engine.patches([(image, 0) for image in image_refs(rows)])
            channels, examples = site.engine.network.lesion_channels, zip_longest(patches, masks)
            sums = noisy_lesion_sums(channels, examples, charge.noise_multiplier, secret)
            return sums | {"units": np.array(len(site.units))}

        return site.charged(self.name, 0, self.model, charge, answer)


class PooledLesionHead(Step):
    """From Gram matrices, which give the pooled head whoever holds which mask."""

    statistics: Sequence[type[Statistic]] = (LesionProducts, HealthyPeaks)
    wording = "A ridge regression from patch features to the training images' masks"

    def fit(self, federation: Federation) -> Checkpoint:
        if heads := self._solve(federation):
            if not postponed_peaks(self.params, federation):
                peaks = federation.sites.sum(HealthyPeaks(model=heads)).arrays["peaks"]
                heads |= outline_cut(peaks)
        elif federation.owner:
            federation.notes.append(
                f"Alone, {federation.owner} has no mask of a lesion, so it finds none, and any "
                "lesion features are those of the whole image."
            )
        else:
            raise DataError(
                "No training image has a mask that marks a lesion, so there is no lesion head to "
                "fit. Name a site's masks, or leave lesion out of model.features. A real site uses "
                "its masks only if as many groups have one as its min_count."
            )
        return federation.with_constants(heads)

    def describe(self, run: "Run", sites: int) -> str:
        model, text = self.params.model, f"{self.wording} drew the outlines."
        if not self.params.segments:
            text = (
                f"{self.wording} located the lesion, and features were averaged over what it found "
                "and over the ring around that."
            )
        if model.lesion_contrast:
            text += " The mean over the whole image was subtracted from both."
        if model.most_masks and not self.params.privacy.dp:
            text += f" It used at most {model.most_masks:,} masks of each site."
        return text

    def _solve(self, federation: Federation) -> Arrays:
        """Return each head's arrays; none if no site has a mask that marks a lesion."""
        labels = len(federation.classes) if self.params.segments else 1
        return solve_lesion_heads(federation.sites.sum(LesionProducts()).arrays, labels)


class MeanLesionHead(PooledLesionHead):
    statistics = (LesionHeads, HealthyPeaks)
    wording = "The mean of each site's ridge regression from patch features to its masks"

    def _solve(self, federation: Federation) -> Arrays:
        total = federation.sites.sum(LesionHeads()).arrays
        masks = total.pop(MASKS)
        return {key: (sums / masks).astype(np.float32) for key, sums in total.items() if masks}


class NoisyLesionHead(PooledLesionHead):
    statistics = (NoisyLesionSums,)
    wording = "The noisy mean contrast between patch features inside and outside the masks"

    def fit(self, federation: Federation) -> Checkpoint:
        if not (heads := self._solve(federation)):
            federation.notes.append(
                "Under this much noise, the training masks are too few to find the lesion. The "
                "lesion features are those of the whole image."
            )
        return federation.with_constants(heads)

    def _solve(self, federation: Federation) -> Arrays:
        """Return heads that give 0 outside lesions and 1 inside; none if the sum is all noise."""
        total, heads = federation.sites.sum(NoisyLesionSums()).arrays, Arrays()
        for path, width in federation.start.lesion_channels.items():
            parts = zip(np.split(total[path], [width, 2 * width]), LESION_SHARES, strict=True)
            contrast, rest, count = (part / share**0.5 for part, share in parts)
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


class LesionHeadAlone(Method):
    """For masks, the lesion head is the whole model."""

    def fit(self, federation: Federation) -> Checkpoint:
        return federation.model

    def describe(self, run: "Run", sites: int) -> str:
        return ""


def all_have_masks(federation: Federation) -> bool:
    return all(member.holdings.has_masks for member in federation.sites.members)


def postponed_peaks(params: Params, federation: Federation) -> HealthyPeaks | None:
    """Return the request for the outline's cut, if `borrow` saves an exchange by asking last."""
    is_unneeded = params.train.strategy == "borrow" and all_have_masks(federation)
    if not (is_unneeded and "lesion" in params.model.features):
        return None
    return HealthyPeaks(model=lesion_heads_in(federation.model.constants))


def lesion_step(params: Params) -> PooledLesionHead:
    if params.privacy.dp:
        return NoisyLesionHead(params)
    return MeanLesionHead(params) if params.train.averages_heads else PooledLesionHead(params)


def noisy_lesion_sums(
    channels: Mapping[str, int],
    examples: Iterable[tuple[Sequence[Tensor], Tensor | None]],
    noise_multiplier: float,
    secret: Keystream,
) -> Arrays:
    """Sum, for each branch, the lesion's contrast with the rest, that rest, and the lesions.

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
            total += np.concatenate([clipped(part[None], 1)[0] * s**0.5 for part, s in shared])
    deviation = noise_multiplier * len(totals) ** 0.5
    noisy = {path: total + deviation * secret.normal(total.shape) for path, total in totals.items()}
    return noisy | {"noise": np.array(deviation**2)}
