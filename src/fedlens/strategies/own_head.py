"""A site's own ridge head, which adds as much of the others' heads as its training images support.

A head is (width + 1, classes): weights on the features as the backbone gives them, then a bias. A
candidate is `amount` times a borrowed head, plus a ridge regression on the error that this leaves.
Each is judged by its exact error on each group when that is left out, and all are blended.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from fedlens.metrics.classification import score
from fedlens.strategies.closed_form import SCALES, head_losses, lowest_loss
from fedlens.strategies.ridge import errors_when_left_out
from fedlens.strategies.standardize import VARIANCE_FLOOR

SENT_PENALTIES = (1.0, 5.0)
"""The weak one serves a site that is much like the sender, and the strong one carries further."""
# A Gaussian likelihood would have 1/2. Half of that blends more, which a few groups need.
_SHARPNESS = 0.25


class Blend(NamedTuple):
    head: np.ndarray
    """It gives logits."""
    amounts: np.ndarray
    """Of each borrowed head, over all candidates."""
    share: float
    """Of the spread of its left-out scores, what comes from the borrowed heads."""
    left_out: np.ndarray
    """Each training image's logits from the blend that was fitted without its group."""


@dataclass(frozen=True)
class TrainingSet:
    features: np.ndarray
    targets: np.ndarray
    """One-hot."""
    weights: np.ndarray
    groups: np.ndarray
    """Numbered from 0."""

    @cached_property
    def groups_by_class(self) -> np.ndarray:
        """Of the classes that are present."""
        return np.array([len(set(self.groups[own > 0])) for own in self.targets.T if own.any()])

    @property
    def can_judge(self) -> bool:
        return len(self.groups_by_class) > 1 and self.groups.max() > 0

    @cached_property
    def mean(self) -> np.ndarray:
        return np.average(self.features, axis=0, weights=self.weights)

    @cached_property
    def scale(self) -> np.ndarray:
        """The site's own deviation. The pooled one would hide its variation behind the others'."""
        variance = self.features.var(axis=0)
        scale = np.sqrt(variance + VARIANCE_FLOOR * variance.mean())
        return np.where(scale, scale, 1)

    @property
    def constant_head(self) -> np.ndarray:
        """It gives the classes' shares."""
        return np.vstack(
            [np.zeros((len(self.mean), self.targets.shape[1])), self.targets.mean(axis=0)]
        )

    def outputs(self, heads: np.ndarray) -> np.ndarray:
        return self.features @ heads[..., :-1, :] + heads[..., -1:, :]

    def heads_to_send(self, subsets: Sequence[np.ndarray]) -> np.ndarray:
        """One for each subset of the features and each of `SENT_PENALTIES`."""
        from sklearn.linear_model import Ridge  # It is slow to import.

        (_, width), classes, heads = self.features.shape, self.targets.shape[1], []
        targets = np.tile(self.targets, len(SENT_PENALTIES))
        for used in subsets:
            ridge = Ridge(
                np.repeat(SENT_PENALTIES, classes) * used.sum(), copy_X=False, solver="cholesky"
            )
            ridge.fit(self.features[:, used] / self.scale[used], targets, self.weights)
            joined = np.zeros((width + 1, targets.shape[1]))
            joined[:-1][used], joined[-1] = (ridge.coef_ / self.scale[used]).T, ridge.intercept_
            heads += np.hsplit(joined, len(SENT_PENALTIES))
        return np.stack(heads)

    def left_out_outputs(self, used: np.ndarray, penalty: float) -> np.ndarray:
        """Give each image the outputs of one of `heads_to_send` that lacks its group."""
        return self.targets - _Ridge(self, used).left_out_errors(self.targets[None], penalty)[0]

    def ridge(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a head on all features, and each image's outputs without its group."""
        ridge = _Ridge(self)
        left_out = self.targets - ridge.left_out_errors(self.targets[None], penalty)[0]
        return ridge.head(self.targets, penalty), left_out

    def left_out_errors(self, penalties: np.ndarray) -> np.ndarray:
        """For each penalty, sum each image's squared error under the head without its group."""
        ridge = _Ridge(self)
        errors = (ridge.left_out_errors(self.targets[None], penalty)[0] for penalty in penalties)
        return np.array([np.square(own).sum(axis=1) @ self.weights for own in errors])

    def agreement(self, heads: np.ndarray) -> float:
        """How sure it is that these heads rank its images better than chance, from 0 to 1."""
        present, counts = self.targets.any(axis=0), self.groups_by_class
        probabilities = softmax(self.outputs(heads.mean(axis=0))[:, present], axis=1)
        auc = score(self.targets[:, present].argmax(axis=1), probabilities)["auc"]
        rare, rest = counts.min(), counts.sum() - counts.min()
        by_chance = np.sqrt((rare + rest + 1) / (12 * rare * rest))  # Mann and Whitney's.
        return float(ndtr((auc - 0.5) / by_chance))

    def blend(
        self, borrowed: np.ndarray, amounts: Sequence[float], penalties: Sequence[float]
    ) -> Blend:
        """`borrowed` is a stack of heads, which may be empty."""
        multiples = [amount * np.eye(len(borrowed)) for amount in amounts if amount]
        unborrowed = np.zeros((int(0 in amounts or not len(borrowed)), len(borrowed)))
        mixes, theirs = np.concatenate([unborrowed, *multiples]), self.outputs(borrowed)
        ridge = _Ridge(self)
        # Errors are linear in the targets, so one pass for each penalty serves every candidate.
        parts = np.concatenate([self.targets[None], theirs])
        errors = np.stack([ridge.left_out_errors(parts, penalty) for penalty in penalties])
        own, gained = errors[:, :1], np.einsum("mh,phnc->pmnc", mixes, errors[:, 1:])
        per_image = self.weights / np.bincount(self.groups)[self.groups]  # Each group counts once.
        losses = np.square(own - gained).sum(axis=-1) @ per_image + 1e-12
        # A few groups cannot tell a useless head from a good one by the error alone.
        trust = np.clip(self.agreement(borrowed), 1e-9, 1 - 1e-9) if len(borrowed) else 0.0
        borrows = mixes.any(axis=1)
        prior = np.where(borrows, trust / max(borrows.sum(), 1), 1 - trust)
        shares = softmax(np.log(prior) - _SHARPNESS * (self.groups.max() + 1) * np.log(losses))

        head = np.tensordot(total := shares.sum(axis=0) @ mixes, borrowed, 1)
        for penalty, row in zip(penalties, shares, strict=True):
            head += ridge.head(
                row.sum() * self.targets - np.tensordot(row @ mixes, theirs, 1), penalty
            )
        from_own = self.targets - np.tensordot(shares.sum(axis=1), own[:, 0], 1)
        from_others = np.tensordot(shares, gained, 2)
        ours, others = (part.std(axis=0).sum() for part in (from_own, from_others))
        scale = self._logit_scale(left_out := from_own + from_others)
        return Blend(head * scale, total, others / (ours + others or 1), left_out * scale)

    def _logit_scale(self, outputs: np.ndarray) -> float:
        unchanged = np.eye(outputs.shape[1])[None]
        losses = head_losses([(outputs, self.targets, self.weights)], unchanged, SCALES)
        return float(SCALES[lowest_loss(losses)[1]])


class _Ridge:
    """One decomposition serves every penalty and every target."""

    def __init__(self, data: TrainingSet, used: np.ndarray | slice = slice(None)) -> None:
        self._data, self._roots = data, np.sqrt(data.weights)[:, None]
        self._scale = data.scale[used] * np.sqrt(len(data.scale[used]))
        self._rows = rows = (data.features - data.mean)[:, used] / self._scale * self._roots
        if len(rows) <= rows.shape[1]:
            variances, axes = np.linalg.eigh(rows @ rows.T)
            self._components = axes * np.sqrt(variances.clip(0))
        else:
            variances, axes = np.linalg.eigh(rows.T @ rows)
            self._components = rows @ axes
        self._variances = variances.clip(0)

    def head(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        errors = self._errors(self._hat_root(penalty), targets * self._roots)
        weights = self._rows.T @ errors / penalty / self._scale[:, None]
        mean = np.average(targets, axis=0, weights=self._data.weights)
        return np.vstack([weights, mean - self._data.mean @ weights])

    def left_out_errors(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        """For a stack of targets: each image's error under the fit without its group."""
        root = self._hat_root(penalty)
        errors = self._errors(root, np.hstack(list(targets)) * self._roots)
        errors = errors_when_left_out(root, errors, self._data.groups)
        return np.stack(np.hsplit(errors / self._roots, len(targets)))

    def _hat_root(self, penalty: float) -> np.ndarray:
        """The intercept is part of the fit, or a left-out image would leak through the mean."""
        intercept = self._roots / np.linalg.norm(self._roots)
        return np.hstack([intercept, self._components / np.sqrt(self._variances + penalty)])

    @staticmethod
    def _errors(root: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return targets - root @ (root.T @ targets)
