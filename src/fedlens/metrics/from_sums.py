"""Metrics of all sites together, with intervals, from the totals of `site_sums.py` alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedlens.metrics.bounds import IntervalModel, auc_basis, share_bases
from fedlens.metrics.calibration import ece_of
from fedlens.metrics.intervals import Estimate, of_classes, on_bases, within_limits
from fedlens.metrics.results import Results
from fedlens.metrics.scores import PooledScores
from fedlens.metrics.site_sums import LOSSES, PAIRS_AT_ONCE, SIZE, Arrays, share_below
from fedlens.metrics.within_site import WITHIN_SITES, is_inflated
from fedlens.params.evaluate import Evaluate
from fedlens.seeds import generator
from fedlens.targets.classification import (
    auc_from_counts,
    confusion_metrics,
    defined_mean,
    mean_by_name,
    ranked_classes,
    ranking_metrics,
    ratio,
)
from fedlens.targets.metric import Metric, values_of
from fedlens.targets.target import Target

_RESAMPLED_BINS = 128


@dataclass(frozen=True)
class PooledSums(PooledScores):
    """The resamples are drawn here, with the variances that the sites have measured."""

    counts: Arrays
    target: Target
    sites: int
    settings: Evaluate
    widening: float = 1

    @property
    def groups(self) -> int:
        return round(self.counts[SIZE][1])

    @property
    def classes(self) -> tuple[str, ...]:
        return self.target.classes

    @property
    def positive(self) -> int | None:
        return self.target.column

    @property
    def size(self) -> tuple[int, int]:
        return int(self.confusion.sum()), self.groups

    @property
    def class_counts(self) -> np.ndarray:
        return self.confusion.sum(axis=1)

    @property
    def class_groups(self) -> np.ndarray:
        return np.rint(self.counts["groups"])

    @property
    def confusion(self) -> np.ndarray:
        return np.rint(self.counts["confusion"]).astype(int)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        own, loss = self.target.term_metrics(self.settings), self._mean_errors[:, 0]
        if (paired := self.counts.get(LOSSES)) is not None:
            loss = paired[:, 1] / paired[:, 0]
        by_name = self._estimates(
            auc=defined_mean(self._aucs[:, self._ranked], axis=1),
            **mean_by_name([*map(self._ranking, self._ranked)]),
            **confusion_metrics(self._confusions, self.positive, None, self.target.is_ordered),
            loss=loss,
        )
        by_name |= term_estimates(own, self.counts, self.widening)
        return of_classes(
            by_name, self.confusion, self.class_groups, self.groups, self.positive, own
        )

    @cached_property
    def calibration_errors(self) -> dict[str, Estimate]:
        brier, (_, said, true) = self._mean_errors[:, 1], self.counts["reliability"]
        gaps = said - true + self._normal("gaps", np.diag(self.counts["gap_variances"]))
        return {
            "ece": ece_of(gaps / self.size[0], self.groups),
            "brier": self._estimates(brier=brier)["brier"].on(IntervalModel("share", self.groups)),
        }

    def of_class(self, column: int) -> dict[str, Estimate]:
        sides = np.eye(2)[(np.arange(len(self.confusion)) == column).astype(int)]
        by_name = self._estimates(
            auc=self._aucs[:, column],
            **self._ranking(column),
            **confusion_metrics(sides.T @ self._confusions @ sides, positive=1),
            loss=self._mean_errors[:, 2 + column],
        )
        sizes = (sides.T @ self.confusion @ sides, self.class_groups @ sides, self.groups)
        return of_classes(by_name, *sizes, positive=1)

    @property
    def within_aucs(self) -> dict[str, Estimate]:
        pairs, right, _ = self.counts["pairs"].T
        changes = PAIRS_AT_ONCE * self._normal("aucs", self.counts["pair_covariance"])
        within = defined_mean(ratio(right + changes, pairs)[:, self._ranked], axis=1)
        estimates = on_bases(self._estimates(site=within), {"site": auc_basis(self.class_groups)})
        return estimates if self.sites > 1 else {}

    @property
    def headline(self) -> dict[str, Estimate]:
        """Real sites keep their class counts, so it goes by what pooling adds to the AUC."""
        within = self.within_aucs.get("site")
        return (
            {WITHIN_SITES: within} if within and is_inflated(self.estimates["auc"], within) else {}
        )

    @property
    def results(self) -> Results:
        curves = {name: self.roc(column) for column, name in enumerate(self.classes)}
        return Results(
            curves={name: rates.tolist() for name, rates in curves.items() if rates is not None},
            confusion=self.confusion.tolist(),
        )

    @property
    def positive_shares(self) -> tuple[float, float] | None:
        """The predicted and true share of positives, unless there are more than two classes."""
        if self.positive is None or len(self.classes) > 2:
            return None
        count, probability, true = self.counts["reliability"].sum(axis=1)
        return probability / count, true / count

    @property
    def tied_share(self) -> float:
        """The share of the AUC's pairs that one bin of the histogram cannot tell apart."""
        counts = self.counts["histogram"][self._ranked].astype(np.float64)
        tied, pairs = counts.prod(axis=1).sum(), counts.sum(axis=2).prod(axis=1).sum()
        return float(tied / pairs) if pairs else 0.0

    @property
    def reliability(self) -> pd.DataFrame:
        bins = pd.DataFrame(self.counts["reliability"].T, columns=["count", "said", "true"])
        bins = bins[bins["count"] > 0.5]
        means = bins[["said", "true"]].div(bins["count"], axis=0)
        return means.assign(count=bins["count"].round().astype(int))

    def roc(self, column: int) -> np.ndarray | None:
        """False and true positive rates; None with one class only."""
        counts = self.counts["histogram"][column, :, ::-1]
        if not counts.sum(axis=1).all():
            return None
        rates = np.pad(counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True), ((0, 0), (1, 0)))
        return np.unique(rates.round(3), axis=1)

    @property
    def _ranked(self) -> list[int]:
        return ranked_classes(len(self.confusion), self.positive)

    def _ranking(self, column: int) -> dict[str, np.ndarray]:
        """Return the `ranking_metrics` of the pooled histogram, and then of each resample of it.

        The histogram does not know a group's images, so the resamples take them all to agree.
        """
        counts, resamples = self.counts["histogram"][column].astype(np.float64), len(self._aucs)
        counts = counts[:, counts.sum(axis=0) > 0].clip(0) if counts.any() else counts[:, :1]
        starts = np.unique(np.linspace(0, counts.shape[1], _RESAMPLED_BINS, False).astype(int))
        coarse = (
            np.add.reduceat(counts, starts, axis=1) * self.groups / max(counts.sum(), self.groups)
        )
        drawn = generator("histogram").gamma(coarse[:, None], size=(2, resamples, len(starts)))
        drawn[:, 0], specificity = coarse, self.settings.at_specificity
        exact, resampled = (ranking_metrics(one[0], one[1], specificity) for one in (counts, drawn))
        return {name: exact[name] + draws - draws[0] for name, draws in resampled.items()}

    @cached_property
    def _aucs(self) -> np.ndarray:
        """The AUCs by resample and class, with DeLong's variance.

        Pairs within a site count as they are, and the others as the histogram has them.
        """
        rest, own = np.moveaxis(self.counts["histogram"].astype(np.float64).clip(0), 1, 0)
        _, right, by_cells = self.counts["pairs"].T
        pairs, effects = own.sum(axis=1) * rest.sum(axis=1), self._design_effects
        aucs = auc_from_counts(rest, own) + ratio(right - by_cells, pairs)
        of_rest = ratio(effects @ self.class_counts - effects * self.class_counts, rest.sum(axis=1))
        variances = effects * _mean_variance(share_below(rest), own)
        variances += of_rest * _mean_variance(share_below(own), rest)
        covariance = self.counts["pair_covariance"]
        deviations = np.sqrt(np.diag(covariance).clip(0))
        correlation = np.nan_to_num(ratio(covariance, np.outer(deviations, deviations)))
        np.fill_diagonal(correlation, 1)
        return aucs.clip(0, 1) + np.sqrt(variances) * self._normal("aucs", correlation)

    @cached_property
    def _design_effects(self) -> np.ndarray:
        """For each class, how many of its images are worth one independent case."""
        return np.nan_to_num(ratio(*self.counts["clustering"].T), nan=1).clip(1)

    @cached_property
    def _confusions(self) -> np.ndarray:
        """The confusion matrix, and then each resample's by a Bayesian bootstrap."""
        effects, shape = self._design_effects[:, None], self.confusion.shape
        drawn = self._generator("confusion").gamma(
            self.confusion / effects, effects, (self.settings.resamples, *shape)
        )
        return np.concatenate([self.confusion[None], drawn])

    @cached_property
    def _mean_errors(self) -> np.ndarray:
        """The loss, the Brier score and each class's loss, and then those of each resample."""
        totals, variances = self.counts["errors"]
        return (totals + self._normal("errors", np.diag(variances))) / max(self.size[0], 1)

    def _normal(self, purpose: str, covariance: np.ndarray) -> np.ndarray:
        """Return a row of zeros, and then a normal draw for each resample."""
        variances, axes = np.linalg.eigh(covariance)
        drawn = self._generator(purpose).normal(size=(self.settings.resamples, len(axes)))
        drawn = (drawn - drawn.mean(axis=0)) / drawn.std(axis=0)
        return np.vstack(
            [np.zeros(len(axes)), drawn @ (axes * np.sqrt(variances.clip(0))) @ axes.T]
        )

    def _generator(self, purpose: str) -> np.random.Generator:
        """Return draws that are independent of those of other scores."""
        return generator(purpose, repr(self.counts["errors"][0].round(3).tolist()))

    def _estimates(self, **metrics: np.ndarray) -> dict[str, Estimate]:
        return _estimates(metrics, self.widening)


def term_estimates(metrics: Sequence[Metric], sums: Arrays, widening: float) -> dict[str, Estimate]:
    """Return the metrics that are sums of terms, from their totals in each resample."""
    estimates, groups = _estimates(values_of(metrics, sums), widening), round(sums[SIZE][1])
    counted = {name: replace(one, groups=groups) for name, one in estimates.items()}
    return within_limits(on_bases(counted, share_bases(metrics, groups)), groups)


def _estimates(metrics: Arrays, widening: float) -> dict[str, Estimate]:
    return {
        name: Estimate(float(values[0]), values[1:], widening=widening)
        for name, values in metrics.items()
    }


def _mean_variance(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the variance of the mean of each row's values, which occur so many times."""
    total = counts.sum(axis=1)
    mean = ratio((values * counts).sum(axis=1), total)
    return ratio((np.square(values - mean[:, None]) * counts).sum(axis=1), total**2)
