"""A site's part of the sums from which `from_sums.py` gets each metric and its interval.

First come plain counts. Then come sums under random weights for the site's own groups, one row for
each resample: Rubin's Bayesian bootstrap. Whole-number weights would now and then draw a single
group and lay its score bare. For the same reason the weights are secret, and differ between arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from fedlens.metrics import calibration
from fedlens.metrics.validation_counts import (
    Cells,
    class_cells,
    coarse_probabilities,
    histograms,
    own_scores,
    score_bins,
)
from fedlens.seeds import generator
from fedlens.targets.classification import (
    auc_from_counts,
    confusion_of,
    counts_by_score,
    log_odds,
    losses,
)
from fedlens.targets.metric import Cases, Metric, terms_of

Arrays = dict[str, np.ndarray]


def share_below(histogram: np.ndarray) -> np.ndarray:
    """Return the share below each bin, with half of the bin itself."""
    total = histogram.sum(axis=-1, keepdims=True)
    return (histogram.cumsum(axis=-1) - histogram / 2) / np.where(total, total, 1)


def resampled_terms(
    cases: Cases, groups: np.ndarray, resamples: int, secret: str, metrics: Sequence[Metric]
) -> Arrays:
    """Sum each term under weights of 1, then each resample's. A metric's terms share theirs."""
    by_group = _adding_groups(groups)
    return {
        key: _weights(groups, resamples, secret, f"metric/{key.split('/')[1]}") @ (by_group @ terms)
        for key, terms in terms_of(metrics, cases).items()
    }


def _adding_groups(groups: np.ndarray) -> sparse.csr_array:
    shape = (groups.max(initial=0) + 1, len(groups))
    return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))), shape)


def _weights(groups: np.ndarray, resamples: int, secret: str, purpose: str) -> np.ndarray:
    """Draw the groups' weights. They are the same for any model, so that resamples pair up."""
    drawn = generator(secret, purpose).exponential(size=(resamples, groups.max(initial=0) + 1))
    return np.vstack([np.ones(drawn.shape[1]), drawn])


@dataclass(frozen=True)
class Scored:
    labels: np.ndarray
    probabilities: np.ndarray
    predicted: np.ndarray
    groups: np.ndarray
    """Numbered from 0."""
    positive: int | None
    least: int | None
    """Groups in a cell; None where a secure sum hides this site's part."""
    order: np.ndarray | None = None
    """What the cells are cut by, if these are scores that have been cut before."""

    @cached_property
    def _cells(self) -> Cells | None:
        keys = own_scores(self.labels, self.probabilities) if self.order is None else self.order
        return class_cells(keys, self.labels, self.groups, self.least) if self.least else None

    def counts(self) -> Arrays:
        classes = self.probabilities.shape[1]
        probability, true, bins = self._claims()
        return {
            "histogram": histograms(self.labels, self.probabilities, range(classes), self._cells),
            "confusion": confusion_of(self.labels, self.predicted, classes),
            "reliability": np.array([np.ones(len(probability)), probability, true]) @ bins,
            "groups": np.array([len(set(self.groups[self.labels == c])) for c in range(classes)]),
        }

    def resampled(
        self, reference: np.ndarray, resamples: int, secret: str, custom: Sequence[Metric] = ()
    ) -> Arrays:
        """Sum under weights of 1, then each resample's. `reference` is the pooled histogram."""
        labels, classes = self.labels, self.probabilities.shape[1]
        ones, (probability, true, bins) = np.ones(len(labels)), self._claims()
        squares = calibration.squared_errors(labels, self.probabilities)
        values = {
            "confusion": np.eye(classes**2)[labels * classes + self.predicted],
            "errors": np.column_stack([ones, losses(labels, self.probabilities), squares]),
            "gaps": np.column_stack([ones, bins * (probability - true)[:, None]]),
            "class_losses": np.column_stack([ones, *map(self._loss_against_rest, range(classes))]),
        }
        by_group = _adding_groups(self.groups)
        sums = {
            name: _weights(self.groups, resamples, secret, name) @ (by_group @ columns)
            for name, columns in values.items()
        }
        cases = Cases(labels, self.probabilities, self.predicted, self.positive)
        sums |= resampled_terms(cases, self.groups, resamples, secret, custom)
        weights = _weights(self.groups, resamples, secret, "ranks")
        ranks = [
            np.vstack([self._ranks(c, reference[c], part[:, self.groups]) for part in parts])
            for parts in [np.array_split(weights, 1 + resamples // 100)]
            for c in range(classes)
        ]
        confusion = sums["confusion"].reshape(-1, classes, classes)
        return sums | {"confusion": confusion, "ranks": np.stack(ranks, axis=1)}

    def _loss_against_rest(self, column: int) -> np.ndarray:
        rest = np.delete(self.probabilities, column, axis=1).sum(axis=1)
        sides = np.column_stack([rest, self.probabilities[:, column]])
        return losses((self.labels == column).astype(int), sides)

    def _ranks(self, column: int, reference: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Give the rest and the class their weight, and the pooled pairs that they get right.

        Last come the pairs within this site, and those of them that are right.
        """
        in_class, bins = self.labels == column, score_bins(self.probabilities, column)
        others_below, own_below = share_below(reference)[:, bins]
        pooled = weights @ np.column_stack(
            [~in_class, in_class, ~in_class * (1 - own_below), in_class * others_below]
        )
        counts = counts_by_score(in_class, log_odds(self.probabilities, column), weights)
        pairs = pooled[:, 0] * pooled[:, 1]
        return np.column_stack([pooled, pairs, np.nan_to_num(auc_from_counts(*counts)) * pairs])

    def _claims(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        probability, true = calibration.confidence_and_outcome(
            self.labels, self.probabilities, self.positive
        )
        if self._cells is not None:
            probability = coarse_probabilities(probability, self._cells)
        return probability, true, calibration.in_bins(probability)
