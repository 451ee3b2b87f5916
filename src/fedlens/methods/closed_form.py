"""A ridge head on frozen features: Fanì et al. 2024, Fed3R.

Sums of features and of their products do not depend on who holds which image, so the head equals
the pooled one under any skew.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax

from fedlens.federation.site import SHARED_LEFT_OUT, Site
from fedlens.federation.statistic import Reads, Reply, Size, Statistic
from fedlens.methods.base import Federation, Method
from fedlens.methods.ridge import Moments, errors_when_left_out, packed
from fedlens.metrics.decisions import smoothing_for
from fedlens.metrics.validation_counts import rounded
from fedlens.models.checkpoint import Arrays, Checkpoint, RegressionBatch
from fedlens.params import Params
from fedlens.targets.classification import auc_of
from fedlens.targets.target import Target

if TYPE_CHECKING:
    from fedlens.experiments.run import Run

RIDGES = np.logspace(-3, 2, 11)
PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0)
SCALES = np.logspace(-1, 3, 81)
UNTUNED_RIDGE = 1.0
# Near 1/2, a probability moves by a quarter of its logit, and two outputs differ by twice that.
UNTUNED_SCALE = 2.0


class GramMatrix(Statistic):
    name, size, high_precision = "products", Size.GRAM, True
    reveals = (
        "Sums of products of its features and labels, which give each class's mean features. With "
        "findings, also how often each is unknown, and such sums without those cases"
    )

    finding: int | None = None
    """If given, only the cases count in which this one is known."""

    def compute(self, site: Site) -> Arrays:
        products = feature_products(_training_batches(site, self.model, self.finding))
        unknown = np.isnan(site.target.as_outputs(site.train.labels)).sum(axis=0)
        return products | ({"unknown": unknown} if site.target.kind == "multilabel" else {})


class LeftOutSiteAucs(Statistic):
    name, size = "leave_out", Size.FEW
    reveals = (
        "Its AUC for each candidate head that is fitted without it. It is sent the total of "
        "`products`, so it learns the others' sum: with two sites, the other's own"
    )

    products: np.ndarray
    images: int
    penalties: np.ndarray
    subsets: np.ndarray

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.train.closed_form.leave_sites_out

    def compute(self, site: Site) -> Arrays:
        batches = list(_training_batches(site, self.model))
        return aucs_when_left_out(batches, self.products, self.images, self.penalties, self.subsets)


class LeaveGroupsOut(Statistic):
    name, size, summed = "leave_groups_out", Size.FEW, False
    reveals = (
        "Nothing. It keeps each training group's score from the head without that group. It is "
        "sent the inverse of the total of `products`, so it learns the others' sum"
    )

    head: np.ndarray
    factor: np.ndarray
    scale: float
    finding: int | None = None
    """If given, the fit is for this one alone."""

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.train.closed_form.leave_groups_out

    def compute(self, site: Site) -> Reply:
        rows, batches = site.split("train"), _training_batches(site, self.model, self.finding)
        groups = pd.factorize(rows["group"])[0]
        logits = logits_when_left_out(batches, groups, self.head, self.factor, self.scale)
        if self.finding is not None:  # The fit for all findings has come before.
            logits, of_finding = site.memory.recall_named(SHARED_LEFT_OUT)["logits"].copy(), logits
            logits[:, self.finding] = of_finding[:, self.finding]
        site.keep_left_out(SHARED_LEFT_OUT, rows, logits)
        return Reply()


class HeadLosses(Statistic):
    name, reads, size = "try_heads", Reads.HELD_OUT, Size.FEW
    reveals = "Its validation loss for each candidate head"

    heads: np.ndarray
    scales: np.ndarray

    def compute(self, site: Site) -> Arrays:
        batches = site.batches(self.model, site.val)
        if site.target.is_exclusive:
            losses = head_losses(batches, self.heads, self.scales)
        else:
            losses = squared_errors(batches, self.heads)
        if site.min_count:
            return {key: rounded(array, bits=12) for key, array in losses.items()}
        return losses


class ClosedForm(Method):
    statistics = (GramMatrix, LeftOutSiteAucs, LeaveGroupsOut, HeadLosses)

    def fit(self, federation: Federation) -> Checkpoint:
        options, total = self.params.train.closed_form, federation.sum(GramMatrix())
        images = sum(member.train_images for member in federation.answered.members)
        used, penalties, self.state = np.arange(federation.width), np.array(options.penalties), {}
        if options.leave_sites_out and not options.ridge:
            used, penalties = self._leave_sites_out(federation, total["products"], images)
        ridges = penalties * len(used) / images if len(penalties) else RIDGES
        ridges, scales = self._candidates(federation, ridges)
        # A finding with unknown cells has other cases than the rest, and so a Gram matrix apart.
        apart = np.flatnonzero(np.rint(total.get("unknown", 0))).tolist()
        sums = {None: total} | {k: federation.sum(GramMatrix(finding=k)) for k in apart}
        fits = {
            finding: Moments.of(own["products"], len(federation.classes)).regression(images, used)
            for finding, own in sums.items()
        }
        heads = fits[None].heads(ridges)
        for finding in apart:
            heads[..., finding] = fits[finding].heads(ridges)[..., finding]
        ridge = scale = 0
        if len(ridges) * len(scales) > 1:
            ridge, scale = best_on_validation(federation, heads, scales)
        for which, fit in fits.items() if options.leave_groups_out else ():
            head, factor = heads[ridge], fit.hat_factor(ridges[ridge])
            federation.answered.ask(
                LeaveGroupsOut(
                    model=federation.arrays,
                    head=head,
                    factor=factor,
                    scale=scales[scale],
                    finding=which,
                )
            )
        self.state |= {"ridge": np.array(ridges[ridge]), "scale": np.array(scales[scale])}
        return federation.with_head(heads[ridge] * scales[scale])

    def describe(self, run: "Run", sites: int) -> str:
        ridge = run.metrics.get("closed_form/ridge")
        return (
            "The head was fitted in closed form, by ridge regression on sums from the sites"
            f"{f' (penalty {ridge:.3g})' if ridge else ''}."
        )

    def _leave_sites_out(
        self, federation: Federation, products: np.ndarray, images: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Choose the features and the penalty. Each site takes its own sums from the total."""
        options, kinds = self.params.train.closed_form, federation.start.features
        penalties = np.array(options.penalties or PENALTIES)
        subsets = [np.ones(federation.width, bool)]
        if options.choose_features and len(kinds) > 1:
            subsets += kinds.values()
        totals = {"sites": np.array(0)}
        if len(federation.answered.members) > 1:
            request = LeftOutSiteAucs(
                model=federation.arrays,
                products=products,
                images=images,
                penalties=penalties,
                subsets=np.array(subsets),
            )
            totals = federation.answered.sum(request).arrays
        if not totals["sites"]:
            federation.notes.append(
                "No site could be left out, which takes two sites, and two classes at one of them. "
                "The closed-form head uses all its features, and validation images chose its ridge."
            )
            return np.flatnonzero(subsets[0]), penalties
        subset, penalty = np.unravel_index(totals["aucs"].argmax(), totals["aucs"].shape)
        self.state["left_out_auc"] = totals["aucs"].max() / totals["sites"]
        for name, columns in kinds.items():
            self.state[f"uses_{name}"] = np.array(float(subsets[subset][columns].all()))
        return np.flatnonzero(subsets[subset]), penalties[[penalty]]

    def _candidates(
        self, federation: Federation, ridges: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        ridge, scale = self.params.train.closed_form.ridge, self.params.train.closed_form.scale
        scale = scale or federation.target.logit_scale
        if not federation.validators.members and not (ridge and scale):
            untuned = UNTUNED_RIDGE if ridges is RIDGES else ridges[len(ridges) // 2]
            ridge, scale = ridge or untuned, scale or UNTUNED_SCALE
            federation.notes.append(
                f"With no validation images to choose on, the closed-form head has ridge {ridge:g} "
                f"and scale {scale:g}. Raise data.split.val, or set both in train.closed_form."
            )
        return np.array([ridge]) if ridge else ridges, np.array([scale]) if scale else SCALES


def best_on_validation(
    federation: Federation, heads: np.ndarray, scales: np.ndarray
) -> tuple[int, int]:
    """Return the numbers of the head and of the scale with the lowest validation loss."""
    request = HeadLosses(model=federation.arrays, heads=heads, scales=scales)
    return lowest_loss(federation.validators.sum(request).arrays)


def logit_scale(federation: Federation, head: np.ndarray) -> float:
    """Return what best turns a ridge head's outputs into logits."""
    if federation.target.logit_scale or not federation.validators.members:
        return untuned_scale(federation.target)
    return SCALES[best_on_validation(federation, head[None], SCALES)[1]]


def untuned_scale(target: Target) -> float:
    return target.logit_scale or UNTUNED_SCALE


def _training_batches(
    site: Site, model: Arrays, finding: int | None = None
) -> Iterator[RegressionBatch]:
    """Yield the training cases. Those in which `finding` is unknown have no weight."""
    share = site.weight / len(site.train)
    for inputs, targets, weights in site.batches(model, site.train):
        counts = 1 if finding is None else ~np.isnan(targets[:, finding])
        yield inputs, np.nan_to_num(targets), weights * share * counts


def feature_products(batches: Iterable[RegressionBatch]) -> Arrays:
    """Return a site's part of the Gram matrix."""
    total = np.zeros(())
    for inputs, targets, weights in batches:
        rows = np.column_stack([inputs, targets]) * np.sqrt(weights)[:, None]
        total = total + rows.T @ rows  # Of an array with itself, numpy computes one triangle.
    return {"products": packed(total)}


def aucs_when_left_out(
    batches: Sequence[RegressionBatch],
    products: np.ndarray,
    images: int,
    penalties: np.ndarray,
    subsets: np.ndarray,
) -> Arrays:
    """Return a site's AUC under each head from the others' sums; zeros if it has one class."""
    inputs, targets, _ = map(np.concatenate, zip(*batches, strict=True))
    aucs, present = np.zeros((len(subsets), len(penalties))), targets.any(axis=0)
    if scored := present.sum() > 1:
        others = images - len(inputs)
        moments = Moments.of(products - feature_products(batches)["products"], targets.shape[1])
        for row, used in zip(aucs, map(np.flatnonzero, subsets), strict=True):
            outputs = inputs @ moments.regression(others, used).heads(
                penalties * len(used) / others
            )
            row[:] = [_macro_auc(targets[:, present], each[:, present]) for each in outputs]
    return {"aucs": aucs, "sites": np.array(int(scored))}


def logits_when_left_out(
    batches: Iterable[RegressionBatch],
    groups: np.ndarray,
    head: np.ndarray,
    factor: np.ndarray,
    scale: float,
) -> np.ndarray:
    """Give each of a site's training images the logits of the head that lacks its group."""
    inputs, targets, weights = map(np.concatenate, zip(*batches, strict=True))
    roots = np.sqrt(weights)[:, None]
    errors = errors_when_left_out(
        roots * (inputs @ factor), roots * (targets - inputs @ head), groups
    )
    return scale * (targets - errors / np.where(roots, roots, 1))


def _macro_auc(targets: np.ndarray, outputs: np.ndarray) -> float:
    return auc_of(targets.argmax(axis=1), softmax(outputs, axis=1))


def head_losses(
    batches: Iterable[RegressionBatch],
    heads: np.ndarray,
    scales: np.ndarray,
) -> Arrays:
    """Sum the loss of each head and scale: on the true class, and on any class."""
    (true, anyone), images = np.zeros((2, len(heads), len(scales))), 0
    for inputs, targets, weights in batches:
        losses = -log_softmax((inputs @ heads)[:, None] * scales[:, None, None], axis=-1)
        true = true + (losses * targets).sum(axis=-1) @ weights
        anyone = anyone + losses.mean(axis=-1) @ weights
        images += len(inputs)
    return {"true": true, "any": anyone, "images": np.array(images)}


def squared_errors(batches: Iterable[RegressionBatch], heads: np.ndarray) -> Arrays:
    """Sum each head's squared error, in the form of `head_losses` with one scale."""
    errors, images = np.zeros(len(heads)), 0
    for inputs, targets, weights in batches:
        errors += np.nansum(np.square(inputs @ heads - targets), axis=-1) @ weights
        images += len(inputs)
    return {"true": errors[:, None], "any": errors[:, None], "images": np.array(images)}


def lowest_loss(total: Arrays) -> tuple[int, int]:
    smoothing = smoothing_for(float(total["images"]))
    loss = (1 - smoothing) * total["true"] + smoothing * total["any"]
    ridge, scale = np.unravel_index(loss.argmin(), loss.shape)
    return int(ridge), int(scale)
