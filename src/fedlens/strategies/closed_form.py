"""A ridge head on frozen features: Fanì et al. 2024, Fed3R.

Sums of features and of their products do not depend on who holds which image, so the head equals
the centralized one under any skew.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax, softmax

from fedlens.metrics.classification import score
from fedlens.metrics.scaling import smoothing_for
from fedlens.models.checkpoint import (
    FEATURE_MEAN,
    FEATURE_SCALE,
    HEAD_BIAS,
    HEAD_WEIGHT,
    Arrays,
    Checkpoint,
    prefixed,
)
from fedlens.params.strategies import ClosedFormOptions
from fedlens.strategies.base import Round, Strategy
from fedlens.strategies.protocol import EXTRA, Report, Sites
from fedlens.strategies.ridge import Moments, errors_when_left_out, packed, packed_size

RIDGES = np.logspace(-3, 2, 11)
PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0)
SCALES = np.logspace(-1, 3, 81)
UNTUNED_RIDGE = 1.0
# Near 1/2, a probability moves by a quarter of its logit, and two outputs differ by twice that.
UNTUNED_SCALE = 2.0


class ClosedForm(Strategy):
    Options = ClosedFormOptions

    def run_round(
        self, sites: Sites, start: Checkpoint, this: Round
    ) -> tuple[Checkpoint, dict[str, Report]]:
        classes, width = start.parameters[HEAD_WEIGHT].shape
        task = this.task("products", start.arrays, {"products": (packed_size(width, classes),)})
        total = sites.sum(replace(task, fine=True))
        fitting = sites.where(lambda member: member.name in total.reports)
        images = sum(member.train_images for member in fitting.members)
        used, penalties, self.state = np.arange(width), np.array(self.options.penalties), {}
        if self.options.leave_sites_out and not self.options.ridge:
            arrays = {"products": total.arrays["products"], "images": np.array(images)}
            used, penalties = self._leave_sites_out(fitting, start, this, arrays)
        ridges = penalties * len(used) / images if len(penalties) else RIDGES
        ridges, scales = self._candidates(ridges, can_choose=this.validators is not None)
        regression = Moments.of(total.arrays["products"], classes).regression(images, used)
        heads = regression.heads(ridges)
        ridge = scale = 0
        if this.validators is not None and len(ridges) * len(scales) > 1:
            ridge, scale = best_on_validation(this, start, heads, scales)
        if self.options.leave_groups_out:
            fit = {"head": heads[ridge], "factor": regression.hat_factor(ridges[ridge])}
            extra = prefixed(EXTRA, fit | {"scale": np.array(scales[scale])})
            fitting.ask(this.task("leave_groups_out", start.arrays | extra, {}))
        self.state |= {"ridge": np.array(ridges[ridge]), "scale": np.array(scales[scale])}
        return with_head(start, heads[ridge] * scales[scale]), total.reports

    def _leave_sites_out(
        self, sites: Sites, start: Checkpoint, this: Round, total: Arrays
    ) -> tuple[np.ndarray, np.ndarray]:
        """The features to use and the penalty. Each site takes its own sums from the total."""
        penalties = np.array(self.options.penalties or PENALTIES)
        subsets = [np.ones(len(start.constants[FEATURE_MEAN]), bool)]
        if self.options.choose_features and len(this.features) > 1:
            subsets += this.features.values()
        found = {"sites": np.array(0)}
        if len(sites.members) > 1:
            extra = total | {"penalties": penalties, "subsets": np.array(subsets)}
            shapes = {"aucs": (len(subsets), len(penalties)), "sites": ()}
            task = this.task("leave_out", start.arrays | prefixed(EXTRA, extra), shapes)
            found = sites.sum(task).arrays
        if not found["sites"]:
            self.notes.append(
                "No site could be left out, which takes two sites, and two classes at one of them. "
                "The closed-form head uses all its features, and validation images chose its ridge."
            )
            return np.flatnonzero(subsets[0]), penalties
        subset, penalty = np.unravel_index(found["aucs"].argmax(), found["aucs"].shape)
        self.state["left_out_auc"] = found["aucs"].max() / found["sites"]
        for name, columns in this.features.items():
            self.state[f"uses_{name}"] = np.array(float(subsets[subset][columns].any()))
        return np.flatnonzero(subsets[subset]), penalties[[penalty]]

    def _candidates(self, ridges: np.ndarray, can_choose: bool) -> tuple[np.ndarray, np.ndarray]:
        ridge, scale = self.options.ridge, self.options.scale
        if not can_choose and not (ridge and scale):
            untuned = UNTUNED_RIDGE if ridges is RIDGES else ridges[len(ridges) // 2]
            ridge, scale = ridge or untuned, scale or UNTUNED_SCALE
            self.notes.append(
                f"With no validation images to choose on, the closed-form head has ridge {ridge:g} "
                f"and scale {scale:g}. Raise data.split.val, or set both in train.closed_form."
            )
        return np.array([ridge]) if ridge else ridges, np.array([scale]) if scale else SCALES


def head_arrays(head: np.ndarray) -> Arrays:
    """From (width + 1, classes), whose last row is the bias."""
    return {
        HEAD_WEIGHT: head[:-1].T.astype(np.float32, order="C"),
        HEAD_BIAS: head[-1].astype(np.float32),
    }


def with_head(start: Checkpoint, head: np.ndarray) -> Checkpoint:
    return replace(start, parameters=start.parameters | head_arrays(head))


def best_on_validation(
    this: Round, start: Checkpoint, heads: np.ndarray, scales: np.ndarray
) -> tuple[int, int]:
    """The numbers of the head and of the scale."""
    assert this.validators is not None
    sent = start.arrays | prefixed(EXTRA, {"heads": heads, "scales": scales})
    shape = (len(heads), len(scales))
    task = this.task("try_heads", sent, {"true": shape, "any": shape, "images": ()})
    return lowest_loss(this.validators.sum(task).arrays)


def head_inputs(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Features as the head's weights meet them, with a 1 for its bias."""
    standardized = (features.astype(np.float64) - arrays[FEATURE_MEAN]) / arrays[FEATURE_SCALE]
    return np.column_stack([standardized, np.ones(len(features))])


def feature_products(batches: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Arrays:
    """A site's part of the sum, from batches of head inputs, one-hot labels and image weights."""
    total = np.zeros(())
    for inputs, targets, weights in batches:
        rows = np.column_stack([inputs, targets])
        total = total + (rows.T * weights) @ rows
    return {"products": packed(total)}


def aucs_when_left_out(
    own: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]],
    products: np.ndarray,
    images: np.ndarray,
    penalties: np.ndarray,
    subsets: np.ndarray,
) -> Arrays:
    """A site's AUC under each head that the others' sums give; zeros if it has a single class."""
    inputs, targets, _ = map(np.concatenate, zip(*own, strict=True))
    aucs, present = np.zeros((len(subsets), len(penalties))), targets.any(axis=0)
    if scored := present.sum() > 1:
        others = int(images) - len(inputs)
        moments = Moments.of(products - feature_products(own)["products"], targets.shape[1])
        for row, used in zip(aucs, map(np.flatnonzero, subsets), strict=True):
            outputs = inputs @ moments.regression(others, used).heads(
                penalties * len(used) / others
            )
            row[:] = [_macro_auc(targets[:, present], each[:, present]) for each in outputs]
    return {"aucs": aucs, "sites": np.array(int(scored))}


def logits_when_left_out(
    own: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    groups: np.ndarray,
    head: np.ndarray,
    factor: np.ndarray,
    scale: np.ndarray,
) -> np.ndarray:
    """Give each of a site's training images the logits of the head that lacks its group."""
    inputs, targets, weights = map(np.concatenate, zip(*own, strict=True))
    roots = np.sqrt(weights)[:, None]
    errors = errors_when_left_out(
        roots * (inputs @ factor), roots * (targets - inputs @ head), groups
    )
    return scale * (targets - errors / roots)


def _macro_auc(targets: np.ndarray, outputs: np.ndarray) -> float:
    return score(targets.argmax(axis=1), softmax(outputs, axis=1))["auc"]


def head_losses(
    batches: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    heads: np.ndarray,
    scales: np.ndarray,
) -> Arrays:
    """A site's validation loss for each head and scale: on the true class, and on any class."""
    (true, anyone), images = np.zeros((2, len(heads), len(scales))), 0
    for inputs, targets, weights in batches:
        losses = -log_softmax((inputs @ heads)[:, None] * scales[:, None, None], axis=-1)
        true = true + (losses * targets).sum(axis=-1) @ weights
        anyone = anyone + losses.mean(axis=-1) @ weights
        images += len(inputs)
    return {"true": true, "any": anyone, "images": np.array(images)}


def lowest_loss(total: Arrays) -> tuple[int, int]:
    smoothing = smoothing_for(float(total["images"]))
    loss = (1 - smoothing) * total["true"] + smoothing * total["any"]
    ridge, scale = np.unravel_index(loss.argmin(), loss.shape)
    return int(ridge), int(scale)
