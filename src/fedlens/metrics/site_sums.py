"""A site's part of the sums from which `from_sums.py` gets each metric and its interval.

For classes they are counts, and a few variances between the site's groups. A metric that is a sum
of terms is summed under random weights for those groups, one row for each resample: Rubin's
Bayesian bootstrap. Whole-number weights would now and then draw a single group and lay its score
bare. For the same reason the weights are secret, and differ between metrics.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from fedlens.metrics import calibration
from fedlens.metrics.validation_counts import (
    Cells,
    class_cells,
    coarse_probabilities,
    histograms,
    rounded,
)
from fedlens.seeds import generator
from fedlens.targets.classification import (
    confusion_of,
    log_odds,
    losses,
)
from fedlens.targets.metric import Cases, Metric, terms_of

Arrays = dict[str, np.ndarray]


SIZE, LOSSES = "size", "resampled_losses"
"""Beside the sums: the cases and their groups; and, to judge a warm-up by, `resampled_losses`."""
PAIRS_AT_ONCE = 1000
"""The unit in which pairs weigh a variance, which would otherwise pass a secure sum's range."""
_COARSE_STEP, _COARSE_CELLS, _COARSE_BITS = 16, 4, 10


def cell_limits(is_coarse: bool) -> tuple[int | None, int]:
    """Return the most cells of a class in a histogram, and how many bins become one."""
    return (_COARSE_CELLS, _COARSE_STEP) if is_coarse else (None, 1)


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
    least: int
    """Groups in a cell."""
    order: np.ndarray
    """What the cells are cut by, so that every view of the scores has the same ones."""
    is_coarse: bool = False
    """Whether each class has a few cells only, with rounded ends, and each sum a few digits."""

    def sums(self) -> Arrays:
        labels, classes = self.labels, self.probabilities.shape[1]
        histogram = histograms(labels, self.probabilities, range(classes), self._cells, self._step)
        probability, true = calibration.confidence_and_outcome(
            labels, self.probabilities, self.positive
        )
        bins = calibration.in_bins(
            probability := coarse_probabilities(probability, self._cells, self._step)
        )
        errors = np.column_stack(
            [
                losses(labels, self.probabilities),
                calibration.squared_errors(labels, self.probabilities),
                *map(self._loss_against_rest, range(classes)),
            ]
        )
        gaps = bins * (probability - true)[:, None]
        measured = {
            "reliability": np.array([np.ones(len(labels)), probability, true]) @ bins,
            "errors": np.array([errors.sum(axis=0), self._variance(errors)]),
            "gap_variances": self._variance(gaps),
            "clustering": np.array([*map(self._clustering, range(classes))]),
            **self._pairs(histogram),
        }
        return {
            k: rounded(a, _COARSE_BITS) if self.is_coarse else a for k, a in measured.items()
        } | {
            "histogram": histogram,
            "confusion": confusion_of(labels, self.predicted, classes),
            "groups": np.array([len(set(self.groups[labels == c])) for c in range(classes)]),
        }

    def resampled_losses(self, resamples: int, secret: str) -> np.ndarray:
        """Sum the cases and their losses under weights that are the same for any model."""
        columns = np.column_stack(
            [np.ones(len(self.labels)), losses(self.labels, self.probabilities)]
        )
        by_group = _adding_groups(self.groups) @ columns
        return _weights(self.groups, resamples, secret, "losses") @ by_group

    @property
    def _step(self) -> int:
        return cell_limits(self.is_coarse)[1]

    @cached_property
    def _cells(self) -> Cells:
        most = cell_limits(self.is_coarse)[0]
        return class_cells(self.order, self.labels, self.groups, self.least, most)

    def _variance(self, columns: np.ndarray) -> np.ndarray:
        """Return that of each column's total, when whole groups are resampled."""
        centred = columns - columns.sum(axis=0) / max(len(columns), 1)
        return np.square(_adding_groups(self.groups) @ centred).sum(axis=0)

    def _clustering(self, column: int) -> tuple[float, float]:
        """Return the variance of a class's ranks by group and by image: its design effect."""
        in_class, ranks = self.labels == column, np.zeros(len(self.labels))
        own = rankdata(log_odds(self.probabilities[in_class], column)) / (in_class.sum() + 1)
        ranks[in_class] = own - 0.5
        return float(self._variance(ranks[:, None])[0]), float(ranks @ ranks)

    def _loss_against_rest(self, column: int) -> np.ndarray:
        rest = np.delete(self.probabilities, column, axis=1).sum(axis=1)
        sides = np.column_stack([rest, self.probabilities[:, column]])
        return losses((self.labels == column).astype(int), sides)

    def _pairs(self, histogram: np.ndarray) -> Arrays:
        """Count each class's pairs at this site, and the right ones: truly, and by the cells.

        Their covariance between the classes is DeLong's, by group.
        """
        counts, changes = np.zeros((len(histogram), 3)), np.zeros(self.probabilities.shape)
        for column, (rest, own) in enumerate(histogram.astype(np.float64)):
            scores, inside = log_odds(self.probabilities, column), self.labels == column
            if not (pairs := inside.sum() * (~inside).sum()):
                continue
            above = rankdata(scores)  # Less its rank on its own side: those below it on the other.
            for side in (inside, ~inside):
                above[side] -= rankdata(scores[side])
                changes[side, column] = above[side] - above[side].mean()
            changes[~inside, column] *= -1
            counts[column] = pairs, above[inside].sum(), own @ share_below(rest) * rest.sum()
        by_group = _adding_groups(self.groups) @ changes / PAIRS_AT_ONCE
        return {"pairs": counts, "pair_covariance": by_group.T @ by_group}
