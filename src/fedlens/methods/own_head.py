"""A site's own ridge head, which adds as much of the others' heads as its training images support.

A head is (width + 1, classes): weights on the features as the backbone gives them, then a bias. A
candidate is `amount` times a borrowed head, plus a ridge regression on the error that this leaves.
Each is judged by its exact error on each group when that is left out, and all are blended, for each
class by itself.

A ridge head is a weighted sum of its training images, which shows who they were. So one that is
sent shrinks towards random weights, and not zero (objective perturbation, Chaudhuri et al. 2011).
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, softmax

from fedlens.errors import listed
from fedlens.federation.site import LabelledFeatures, Site, noise_secret
from fedlens.federation.sites import Holdings
from fedlens.federation.statistic import Statistic
from fedlens.methods.base import Federation
from fedlens.methods.closed_form import SCALES, head_losses, lowest_loss
from fedlens.methods.ridge import VARIANCE_FLOOR, Ridge, errors_when_left_out
from fedlens.models.case_inputs import CaseInputs
from fedlens.models.checkpoint import Arrays
from fedlens.seeds import generator
from fedlens.storage.columns import IMAGES
from fedlens.targets.classification import auc_of

NOISY_HEADS = (
    "A site with few images added noise to the heads that it sent, by objective perturbation "
    "(Chaudhuri et al., 2011) and with no formal guarantee."
)
SENT_PENALTIES = (1.0, 5.0)
"""The weak one serves a site that is much like the sender, and the strong one carries further."""
# A Gaussian likelihood would have 1/2. Half of that blends more, which a few groups need.
_SHARPNESS = 0.25
# How far a typical image may move a head, in deviations of its noise. Several are lent at once.
_SEPARATION, _LENT_SEPARATION = 1.8, 1.25
# This many images hide each other as well as that noise does. So do as many as there are features.
_ENOUGH_IMAGES = 340
# With this many groups of a class, a site's word on it counts half as much as with very many.
_HALF_SUPPORT = 20
# Of a noisy head that is fully trusted, at an amount of 1, as a share of the labels' own spread.
_NOISY_SPREAD = 0.22


class Ensemble(NamedTuple):
    head: np.ndarray
    """It gives logits."""
    amounts: np.ndarray
    """Of each borrowed head, over all candidates."""
    share: float
    """Of the spread of its left-out scores, what comes from the borrowed heads."""
    left_out: np.ndarray
    """Each training image's logits from the blend that was fitted without its group."""


class RidgeFit(NamedTuple):
    head: np.ndarray
    left_out: np.ndarray
    """Each training image's outputs from the head that was fitted without its group."""


@dataclass(frozen=True)
class TrainingSet:
    features: np.ndarray
    targets: np.ndarray
    """As `Target.as_outputs` gives them, with NaN for a finding that is unknown."""
    weights: np.ndarray
    groups: np.ndarray
    """Numbered from 0."""
    secret: str | None = None
    """What the noise of the heads that it sends is drawn from. Without it they have none."""
    logit_scale: float | None = None
    """The target's. With None the targets are one-hot, and it is fitted."""
    covariates: int = 0
    """How many of the features, at their end, have their scale already."""

    @classmethod
    def of(cls, site: Site, model: Arrays, rows: pd.DataFrame) -> "TrainingSet":
        data = cls.at(site, site.raw_data(model, rows), rows)
        return data if site.params.train.federates else replace(data, secret=None)

    @classmethod
    def at(cls, site: Site, data: LabelledFeatures, rows: pd.DataFrame) -> "TrainingSet":
        """Take features that the site has just computed of these rows."""
        network, params = site.engine.network, site.params
        is_usual = (
            site.target.is_exclusive and network.inputs == CaseInputs() and IMAGES not in rows
        )
        problem = [params.data.target.columns, params.data.case, params.covariates, network.by_max]
        labels = rows.sort_values("digest")["label"].astype("str").tolist()
        secret = noise_secret(
            rows, *[] if is_usual else [problem, network.inputs.sees_images, labels]
        )
        return cls(*data, secret, site.target.logit_scale, network.inputs.width)

    @cached_property
    def _groups_of_each(self) -> np.ndarray:
        return np.array([len(set(self.groups[column > 0])) for column in self.targets.T])

    @property
    def groups_by_class(self) -> np.ndarray:
        """The number of groups in each class that is present."""
        return self._groups_of_each[self.targets.any(axis=0)]

    @property
    def is_one_problem(self) -> bool:
        """Whether its outputs are one number or two classes, and so cannot be treated apart."""
        return self.targets.shape[1] == (1 if self.logit_scale else 2)

    @property
    def support(self) -> np.ndarray:
        """What each class's part of its heads counts in a mean, in tenths from 0.1 to 1."""
        if self.is_one_problem:
            return np.ones(self.targets.shape[1])
        groups = self._groups_of_each
        return np.ceil(10 * groups / (groups + _HALF_SUPPORT)).clip(1) / 10

    @property
    def can_judge(self) -> bool:
        varies = bool(self.logit_scale) or len(self.groups_by_class) > 1
        return varies and self.groups.max() > 0

    @cached_property
    def mean(self) -> np.ndarray:
        return np.average(self.features, axis=0, weights=self.weights)

    @cached_property
    def scale(self) -> np.ndarray:
        """The site's own deviation. The pooled one would hide its variation behind the others'."""
        variance = self.features[:, : len(self.mean) - self.covariates].var(axis=0)
        scale = np.sqrt(variance + VARIANCE_FLOOR * variance.mean())
        return np.append(np.where(scale, scale, 1), np.ones(self.covariates))

    @property
    def constant_head(self) -> np.ndarray:
        """The head that gives every image the classes' shares."""
        shares = np.nan_to_num(self.targets).mean(axis=0)
        return np.vstack([np.zeros((len(self.mean), len(shares))), shares])

    def outputs(self, heads: np.ndarray) -> np.ndarray:
        return self.features @ heads[..., :-1, :] + heads[..., -1:, :]

    def heads_to_send(self, subsets: Sequence[np.ndarray]) -> np.ndarray:
        """Return one head for each subset of the features and each of `SENT_PENALTIES`."""
        ridges = (_Regressions(self, used) for used in subsets)
        fits = (one.fit(p, _LENT_SEPARATION) for one in ridges for p in SENT_PENALTIES)
        return np.stack([fit.head for fit in fits])

    def left_out_outputs(self, used: np.ndarray, penalty: float) -> np.ndarray:
        """Give each image the outputs of one of `heads_to_send` that lacks its group."""
        return _Regressions(self, used).fit(penalty, _LENT_SEPARATION).left_out

    def logit_scale_of(self, used: np.ndarray, penalty: float) -> float:
        """Return what best turns the outputs of one of `heads_to_send` into logits."""
        return self.logit_scale or self._logit_scale(self.left_out_outputs(used, penalty))

    def rescaled(self, heads: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """Give noisy heads, whose own scale says little, a spread that suits these labels."""
        deviations = pd.DataFrame(self.targets).std(ddof=0).fillna(0).to_numpy().clip(0.1)
        spreads = self.outputs(heads).std(axis=1, keepdims=True)
        return heads / spreads.clip(1e-12) * _NOISY_SPREAD * deviations * np.sqrt(trust)

    def ridge(self, penalty: float) -> RidgeFit:
        return _Regressions(self).fit(penalty)

    def left_out_errors(self, penalties: np.ndarray, sites: int) -> np.ndarray:
        """Sum each image's squared error under the head without its group, for each penalty.

        The heads of several sites share a penalty, so their mean has more noise than one head.
        """
        ridge, separation = _Regressions(self), _SEPARATION / sites**0.5
        errors = (self.targets - ridge.fit(penalty, separation).left_out for penalty in penalties)
        return np.array([np.nansum(np.square(error), axis=1) @ self.weights for error in errors])

    def agreement(self, heads: np.ndarray) -> float:
        """Return how sure it is that these heads rank its images better than chance, 0 to 1."""
        if self.logit_scale:
            said, true = (
                pd.DataFrame(one) for one in (self.outputs(heads.mean(axis=0)), self.targets)
            )
            with np.errstate(invalid="ignore", divide="ignore"):
                correlations = said.corrwith(true).fillna(0)
            return float(ndtr(correlations.mean() * self.groups.max() ** 0.5))
        present, counts = self.targets.any(axis=0), self.groups_by_class
        probabilities = softmax(self.outputs(heads.mean(axis=0))[:, present], axis=1)
        auc = auc_of(self.targets[:, present].argmax(axis=1), probabilities)
        rare, rest = counts.min(), counts.sum() - counts.min()
        by_chance = np.sqrt((rare + rest + 1) / (12 * rare * rest))  # Mann and Whitney's.
        return float(ndtr((auc - 0.5) / by_chance))

    def blend(
        self, borrowed: np.ndarray, amounts: Sequence[float], penalties: Sequence[float]
    ) -> Ensemble:
        """Blend ridge fits that begin from a stack of borrowed heads, which may be empty."""
        multiples = [amount * np.eye(len(borrowed)) for amount in amounts if amount]
        unborrowed = np.zeros((int(0 in amounts or not len(borrowed)), len(borrowed)))
        mixes, theirs = np.concatenate([unborrowed, *multiples]), self.outputs(borrowed)
        ridge = _Regressions(self)
        # Errors are linear in the targets, so one pass for each penalty serves every candidate.
        parts = np.concatenate([self.targets[None], theirs])
        errors = np.stack([ridge.left_out_errors(parts, penalty) for penalty in penalties])
        unborrowed_errors, gained = errors[:, :1], np.einsum("mh,phnc->pmnc", mixes, errors[:, 1:])
        per_image = self.weights / np.bincount(self.groups)[self.groups]  # Each group counts once.
        losses = per_image @ np.square(unborrowed_errors - gained) + 1e-12
        if self.is_one_problem:
            losses[:] = losses.sum(axis=-1, keepdims=True)
        # A few groups cannot tell a useless head from a good one by the error alone.
        prior_weight = np.clip(self.agreement(borrowed), 1e-9, 1 - 1e-9) if len(borrowed) else 0.0
        borrows = mixes.any(axis=1)
        prior = np.where(borrows, prior_weight / max(borrows.sum(), 1), 1 - prior_weight)
        evidence = -_SHARPNESS * (self.groups.max() + 1) * np.log(losses)
        shares = softmax(np.log(prior)[:, None] + evidence, axis=(0, 1))  # For each class apart.
        amounts_by_penalty = np.einsum("pmc,mh->phc", shares, mixes)
        head = np.einsum("hc,hwc->wc", total := amounts_by_penalty.sum(axis=0), borrowed)
        for penalty, row, own in zip(penalties, shares, amounts_by_penalty, strict=True):
            rest = row.sum(axis=0) * self.targets - np.einsum("hc,hnc->nc", own, theirs)
            head += ridge.head(rest, penalty)
        unborrowed = np.einsum("pc,pnc->nc", shares.sum(axis=1), unborrowed_errors[:, 0])
        from_own = np.nan_to_num(self.targets - unborrowed)
        from_others = np.einsum("pmc,pmnc->nc", shares, gained)
        ours, others = (part.std(axis=0).sum() for part in (from_own, from_others))
        left_out = from_own + from_others
        scale = self.logit_scale or self._logit_scale(left_out)
        share = others / (ours + others or 1)
        return Ensemble(head * scale, total.mean(axis=1), share, left_out * scale)

    def _logit_scale(self, outputs: np.ndarray) -> float:
        unchanged = np.eye(outputs.shape[1])[None]
        losses = head_losses([(outputs, self.targets, self.weights)], unchanged, SCALES)
        return float(SCALES[lowest_loss(losses)[1]])


class _Regressions:
    """A `_SiteRegression` for each set of outputs that are known in the same cases."""

    def __init__(self, data: TrainingSet, used: np.ndarray | None = None) -> None:
        self._data, self._parts = data, list[tuple[np.ndarray, np.ndarray, _SiteRegression]]()
        patterns, pattern_of = np.unique(~np.isnan(data.targets.T), axis=0, return_inverse=True)
        for number, rows in enumerate(patterns):
            columns, part = pattern_of == number, data
            if not (rows.all() and columns.all()):
                part = replace(
                    data,
                    features=data.features[rows],
                    targets=data.targets[np.ix_(rows, columns)],
                    weights=data.weights[rows],
                    groups=pd.factorize(data.groups[rows])[0],
                    secret=data.secret and f"{data.secret} {columns.argmax()}",
                )
            if part is data or part.groups.max(initial=0) > 0:
                self._parts.append((rows, columns, _SiteRegression(part, used)))

    def fit(self, penalty: float, separation: float = _SEPARATION) -> RidgeFit:
        """Fit a head to send. Its parts share what it may show of an image."""
        head, left_out = np.zeros_like(self._data.constant_head), np.zeros_like(self._data.targets)
        for rows, columns, part in self._parts:
            fit = part.fit(penalty, separation * columns.mean() ** 0.5)
            head[:, columns], left_out[np.ix_(rows, columns)] = fit
        return RidgeFit(head, left_out)

    def head(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        head = np.zeros_like(self._data.constant_head)
        for rows, columns, part in self._parts:
            head[:, columns] = part.head(targets[np.ix_(rows, columns)], penalty)
        return head

    def left_out_errors(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        errors = np.zeros_like(targets)
        for rows, columns, part in self._parts:
            known = np.ix_(np.ones(len(targets), bool), rows, columns)
            errors[known] = part.left_out_errors(targets[known], penalty)
        return errors


class _SiteRegression:
    """Ridge fits on a site's weighted and standardised rows, with their left-out errors."""

    def __init__(self, data: TrainingSet, used: np.ndarray | None = None) -> None:
        self._data, self._roots = data, np.sqrt(data.weights)[:, None]
        self._used = used = np.ones(len(data.mean), bool) if used is None else used
        self._scale = data.scale[used] * np.sqrt(used.sum())
        self._rows = rows = (data.features - data.mean)[:, used] / self._scale * self._roots
        self._solver = Ridge.of_rows(rows)
        self._components = rows @ self._solver.axes

    def fit(self, penalty: float, separation: float = _SEPARATION) -> RidgeFit:
        """Fit a head to send."""
        data = self._data
        start = self._on_raw_features(self._noise(penalty) / separation, 0)
        rest = data.targets - data.outputs(start)
        left_out = data.targets - self.left_out_errors(rest[None], penalty)[0]
        return RidgeFit(start + self.head(rest, penalty), left_out)

    def head(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        weights = self._solver.weights(self._rows.T @ (targets * self._roots), penalty)
        return self._on_raw_features(weights, np.average(targets, 0, self._data.weights))

    def _noise(self, penalty: float) -> np.ndarray:
        """Draw weights as large as a typical image's part, less what the other images hide."""
        data, shape = self._data, (len(self._scale), self._data.targets.shape[1])
        if data.secret is None:
            return np.zeros(shape)
        errors = self._errors(self._hat_root(penalty), data.targets * self._roots)
        squared_lengths, moves, others = np.square(self._rows).sum(axis=1).clip(1e-300), 0.0, 0.0
        for group in pd.Series(data.groups).groupby(data.groups).indices.values():
            part = self._rows[group].T @ errors[group]  # An image shows through all of its group.
            moves += np.square(self._rows[group] @ part).sum(axis=1) @ (1 / squared_lengths[group])
            others += np.square(part).sum()
        unhidden = moves / len(errors) - others / min(_ENOUGH_IMAGES, shape[0])
        # Two heads with one draw would cancel it.
        drawn = generator(data.secret, repr(float(penalty)), *shape).normal(size=shape)
        if not data.logit_scale:  # What all classes share says nothing, so it needs no noise.
            drawn -= drawn.mean(axis=1, keepdims=True)
        return drawn * max(unhidden, 0) ** 0.5 / penalty

    def _on_raw_features(self, weights: np.ndarray, mean: np.ndarray | float) -> np.ndarray:
        raw = np.zeros((len(self._used), weights.shape[1]))
        raw[self._used] = weights / self._scale[:, None]
        return np.vstack([raw, mean - self._data.mean @ raw])

    def left_out_errors(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        """Give each image's error under the fit without its group, for a stack of targets."""
        root = self._hat_root(penalty)
        errors = self._errors(root, np.hstack(list(targets)) * self._roots)
        errors = errors_when_left_out(root, errors, self._data.groups)
        return np.stack(np.hsplit(errors / self._roots, len(targets)))

    def _hat_root(self, penalty: float) -> np.ndarray:
        """Return a root of the hat matrix. Without the intercept, the mean would leak."""
        intercept = self._roots / np.linalg.norm(self._roots)
        return np.hstack([intercept, self._components / np.sqrt(self._solver.variances + penalty)])

    @staticmethod
    def _errors(root: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return targets - root @ (root.T @ targets)


class FromOwnHead(Statistic):
    """A statistic to which a site adds only if it can solve for a head of its own."""

    @classmethod
    def parts_from(cls, holdings: Holdings) -> Collection[str]:
        return holdings.classes if holdings.has_a_head else ()


def senders_of(federation: Federation) -> list[str]:
    """Return the sites that sent a head in the last sum, and note the others."""
    senders = [name for name, report in federation.reports.items() if report["sends"]]
    if senders and (silent := [name for name in federation.reports if name not in senders]):
        federation.notes.append(
            f"{listed(silent)} sent no head, for want of a second class with enough groups."
        )
    return senders
