"""Membership attacks on features, heads and lesion heads, scored as Carlini et al. 2022 ask.

The attacker holds the candidates and other images of their kind, which are the reference. Each
attack scores the candidates, and members tend to score high.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from scipy.stats import norm

from fedlens.data.images.masks import with_usable_masks
from fedlens.methods.lesion.masked_images import MaskedImages
from fedlens.methods.lesion.ridge import (
    LesionRidge,
    lesion_ridge,
    marks_a_lesion,
    ridge_under_noise,
)
from fedlens.methods.ridge import VARIANCE_FLOOR
from fedlens.metrics.bounds import IntervalModel, auc_basis
from fedlens.metrics.intervals import Estimate, bootstrap, class_groups
from fedlens.targets.classification import auc_from_counts, counts_by_score

# As a share of the mean variance. A small reference estimates only the largest components.
_SHRINKAGE = 2.0
_RIDGE, _NEARLY = 1e-6, 0.1
CLASS = "Class"
"""Where the labels are no classes, a column that takes their place."""


def class_of(rows: pd.DataFrame) -> pd.Series:
    return rows[CLASS if CLASS in rows else "label"]


class Reference:
    """The centre of other images of the same kind, and their whitening."""

    def __init__(self, features: np.ndarray) -> None:
        self.centre, variances = features.mean(axis=0), features.var(axis=0)
        self._scale = np.sqrt(variances + VARIANCE_FLOOR * variances.mean()).clip(1e-12)
        rows = (features - self.centre) / self._scale
        variances, axes = np.linalg.eigh(rows @ rows.T / len(rows))
        self._root = (axes / np.sqrt(len(rows) * (variances.clip(0) + _SHRINKAGE))).T @ rows

    def by_mean(self, features: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Score by how far a mean, or a multiple of it, leans towards each (Homer et al. 2008)."""
        towards = mean - self.centre * (mean @ self.centre) / (self.centre @ self.centre or 1)
        return self.by_change(features, towards)

    def by_change(self, features: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Score by how far each lies along the difference of a mean from the reference's."""
        return self._whitened_products(features, change / self._scale)

    def by_head(self, features: np.ndarray, labels: np.ndarray, head: np.ndarray) -> np.ndarray:
        """Score by the margin under a (width, classes) head, less what all of a class share.

        A head is a weighted sum of its training images, and whitening leaves each one's own part.
        """
        margins = self._whitened_products(features, head * self._scale[:, None])
        return (margins * labels).sum(axis=1) - margins.mean(axis=1)

    def by_regression(
        self, features: np.ndarray, labels: np.ndarray, head: np.ndarray
    ) -> np.ndarray:
        """Score in the same way under a head for findings or a number.

        A member has pulled each output towards its label, by as much as that is unusual.
        """
        margins = self._whitened_products(features, head * self._scale[:, None])
        unusual = np.nan_to_num(labels - pd.DataFrame(labels).mean().to_numpy())
        return (margins * unusual).sum(axis=1) / np.linalg.norm(unusual, axis=1).clip(1e-9)

    def _whitened_products(self, features: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        whitened = vectors - self._root.T @ (self._root @ vectors)
        return (features - self.centre) / self._scale @ whitened


def by_leverage(features: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Score by a low leverage under a Gram matrix, a covariance, or rows of features themselves."""
    is_gram = matrix.shape[0] == matrix.shape[1] and np.allclose(matrix, matrix.T)
    gram = _with_ridge(matrix if is_gram else matrix.T @ matrix)
    return -(features * np.linalg.solve(gram, features.T).T).sum(axis=1)


def by_histogram(bins: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Score by how much higher a histogram is at each candidate's bin than the candidates' law."""
    usual = norm.pdf(bins, bins.mean(), max(bins.std(), 1))
    return np.log(counts[bins] / max(counts.sum(), 1) / usual.clip(1e-9) + 0.1)


def outputs_from_products(inputs: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Read labels from the Gram matrix of inputs and labels, by least squares."""
    width = inputs.shape[1]
    head = np.linalg.solve(_with_ridge(products[:width, :width]), products[:width, width:])
    return inputs @ head


def are_read(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Mark the cases whose class is the largest output, or whose every value is nearly hit."""
    if np.isin(labels, (0, 1)).all():
        return outputs.argmax(axis=1) == labels.argmax(axis=1)
    return ~(np.abs(outputs - labels) > _NEARLY).any(axis=1)


def _with_ridge(gram: np.ndarray) -> np.ndarray:
    return gram + _RIDGE * np.abs(np.diag(gram)).mean() * np.eye(len(gram))


def by_whitening(features: np.ndarray, centre: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """Score by a short length under a whitening that was fitted to the members."""
    return -np.square((features - centre) @ whitening.T).sum(axis=1)


_MOST_HELD_OUT = 1000


class LesionAttack:
    """An attack on a lesion head, by someone who has a candidate's mask as well as its image.

    The attacker fits a head of their own to other images. A member has moved the run's head away
    from that one, in the direction in which it would move theirs.
    """

    def __init__(self, images: MaskedImages, path: str) -> None:
        """Take each half of the held-out images as the reference for the other candidates."""
        rows, engine, params = images.rows, images.engine, images.params
        is_member, channels = rows["split"] == "train", engine.network.lesion_channels
        by_client = rows[is_member].groupby("client")
        members = [with_usable_masks(own, 0, params.model.most_masks) for _, own in by_client]
        held_out = with_usable_masks(rows[~is_member], 0, _MOST_HELD_OUT)
        rows = pd.concat([*members, held_out])
        counts = [len(replace(images, rows=own).frames) for own in members if len(own)]
        ridge = lesion_ridge(max(sum(counts), 1))
        if params.train.averages_heads and counts:
            ridge = ridge_under_noise(float(np.mean(counts)), channels[path])
        halves = pd.Series(pd.factorize(rows["group"], sort=True)[0] % 2, rows.index)
        self._halves: list[tuple[np.ndarray, Reference, pd.DataFrame]] = []
        for half in (0, 1):
            known = replace(images, rows=held_out[halves[held_out.index] != half])
            candidates, products = replace(images, rows=rows[halves == half]), known.products()
            if len(candidates.rows) and marks_a_lesion(products, images.labels):
                own = LesionRidge(products[path], ridge, images.labels)
                branch = list(channels).index(path)
                steps, tried = (_unit_steps(own, one, branch) for one in (known, candidates))
                self._halves.append((own.weights, Reference(steps.to_numpy()), tried))

    def scores(self, weights: np.ndarray) -> pd.Series:
        """Score each image that has a mask, against (outputs, channels) weights."""
        by_image: dict[int, float] = {}
        for known_weights, reference, steps in self._halves:
            along = reference.by_change(steps.to_numpy(), (weights.T - known_weights).ravel())
            by_image.update(zip(steps.index, along, strict=True))
        return pd.Series(by_image, dtype=float)


def _unit_steps(ridge: LesionRidge, images: MaskedImages, branch: int) -> pd.DataFrame:
    gradients = np.stack(
        [ridge.gradient(patches[branch], mask) for patches, mask in images.examples()]
    )
    firsts = np.flatnonzero(~images.frames["image_id"].duplicated())  # A volume's slices add up.
    steps = ridge.steps(np.add.reduceat(gradients, firsts)).reshape(len(firsts), -1)
    lengths = np.linalg.norm(steps - steps.mean(axis=0), axis=1, keepdims=True)
    return pd.DataFrame(steps / lengths.clip(1e-300), images.rows.index)


FALSE_POSITIVE_RATES = (0.01, 0.1)


def confidence(labels: np.ndarray, logits: np.ndarray, scale: float | None = None) -> np.ndarray:
    """Return the true label's log-odds, which tell images apart where the loss has rounded to 0.

    Yeom et al. 2018 take an image for a training image if the model is sure of its true label.
    `labels` are as `Target.as_outputs` gives them. With its `logit_scale`, the error is scored.
    """
    if scale:
        return -np.log(np.nansum(np.square(logits / scale - labels), axis=1) + 1e-12)
    is_true = labels > 0
    return logits[is_true] - logsumexp(np.where(is_true, -np.inf, logits), axis=1)


def attack_scores(rows: pd.DataFrame) -> pd.Series:
    """Return how far each `confidence` lies above that of the strangers of its class and site.

    Ranks would hide a rare class whose members all stand out, since those cannot all be first.
    """
    strangers = rows["confidence"].where(~rows["member"])
    alike = strangers.groupby([class_of(rows), rows["client"]])
    # A stranger is part of the mean, and so lies nearer to it than a member would by chance.
    variance = 1 + np.where(rows["member"], 1, -1) / alike.transform("count").clip(lower=2)
    offsets = (rows["confidence"] - alike.transform("mean")) / variance**0.5
    spread = np.square(offsets.where(~rows["member"])).groupby(rows["client"]).transform("mean")
    return offsets / spread.replace(0, 1) ** 0.5


def attack_metrics(rows: pd.DataFrame, resamples: int) -> dict[str, Estimate]:
    """Return `auc` and each `tpr_at_<rate>`, from rows with `score`, `member` and `group`."""
    member, scores = rows["member"].to_numpy(), rows["score"].to_numpy()
    metrics = bootstrap(
        lambda weights: _metrics(*counts_by_score(member, scores, weights)),
        rows["group"],
        resamples,
    )
    basis = auc_basis(class_groups(member.astype(int), rows["group"], 2))
    metrics = {
        name: estimate.on(basis if name == "auc" else IntervalModel("share", basis.groups))
        for name, estimate in metrics.items()
    }
    for rate in FALSE_POSITIVE_RATES:
        if (~member).sum() * rate < 1:  # One false positive would already be more than that.
            metrics[f"tpr_at_{rate:g}"] = Estimate(np.nan, np.full(resamples, np.nan))
    return metrics


def _metrics(others: np.ndarray, members: np.ndarray) -> dict[str, np.ndarray]:
    metrics = {"auc": auc_from_counts(others, members)}
    false, true = others[:, ::-1].cumsum(axis=1), members[:, ::-1].cumsum(axis=1)
    defined = np.where((false[:, -1] > 0) & (true[:, -1] > 0), true[:, -1], np.nan)
    for rate in FALSE_POSITIVE_RATES:
        allowed = false <= rate * false[:, -1:] + 1e-9
        metrics[f"tpr_at_{rate:g}"] = (true * allowed).max(axis=1) / defined
    return metrics
