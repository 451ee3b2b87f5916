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
from fedlens.metrics.site_sums import Arrays
from fedlens.metrics.validation_counts import BINS, cells, coarse_histogram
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


def reference_for_sites(histogram: np.ndarray, least: int, unbinned: bool) -> np.ndarray:
    """Coarsen an exact total, from which a site could work out the others' scores."""

    def coarse(counts: np.ndarray, sign: int) -> np.ndarray:
        bins = np.repeat(np.arange(BINS), np.rint(counts).astype(int))
        rows = cells(sign * bins, np.arange(len(bins)), min(least, len(bins)))
        return coarse_histogram(bins, list(rows))

    if (
        unbinned
    ):  # Of two classes, one's own scores are the other's rest. Both are cut from one end.
        histogram = np.array(
            [[coarse(rest, -1), coarse(of_class, 1)] for rest, of_class in histogram]
        )
    return histogram.astype(np.float32)


@dataclass(frozen=True)
class PooledSums(PooledScores):
    counts: Arrays
    sums: Arrays
    reference: np.ndarray
    unbinned: bool
    """Whether the histogram is exact, as it is in a secure sum."""
    target: Target
    groups: int
    sites: int
    settings: Evaluate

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
        errors, own = self.sums["errors"], self.target.term_metrics(self.settings)
        by_name = _estimates(
            auc=defined_mean(self._aucs[:, self._ranked], axis=1),
            **mean_by_name([*map(self._ranking, self._ranked)]),
            **confusion_metrics(
                self.sums["confusion"], self.positive, None, self.target.is_ordered
            ),
            loss=errors[:, 1] / errors[:, 0],
        )
        by_name |= term_estimates(own, self.sums, self.groups)
        return of_classes(
            by_name, self.confusion, self.class_groups, self.groups, self.positive, own
        )

    @cached_property
    def calibration_errors(self) -> dict[str, Estimate]:
        errors, gaps = self.sums["errors"], self.sums["gaps"]
        brier = _estimates(brier=errors[:, 2] / errors[:, 0])["brier"]
        ece = ece_of(gaps[:, 1:] / gaps[:, :1], self.groups)
        return {"ece": ece, "brier": brier.on(IntervalModel("share", self.groups))}

    def of_class(self, column: int) -> dict[str, Estimate]:
        sides = np.eye(2)[(np.arange(len(self.confusion)) == column).astype(int)]
        losses = self.sums["class_losses"]
        by_name = _estimates(
            auc=self._aucs[:, column],
            **self._ranking(column),
            **confusion_metrics(sides.T @ self.sums["confusion"] @ sides, positive=1),
            loss=losses[:, 1 + column] / losses[:, 0],
        )
        sizes = (sides.T @ self.confusion @ sides, self.class_groups @ sides, self.groups)
        return of_classes(by_name, *sizes, positive=1)

    @property
    def within_aucs(self) -> dict[str, Estimate]:
        ranks = self.sums["ranks"][:, self._ranked]
        within = defined_mean(ratio(ranks[..., 5], ranks[..., 4]), axis=1)
        estimates = on_bases(_estimates(site=within), {"site": auc_basis(self.class_groups)})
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
        """The AUCs by resample and class, to first order in each image's weight (DeLong).

        Each side's exact scores meet the other's coarse ones, so the errors of coarsening cancel.
        """
        ranks, reference = self.sums["ranks"], self.reference.astype(np.float64)
        aucs = ratio(ranks[..., 2:4], ranks[..., :2]).sum(axis=-1)
        aucs -= auc_from_counts(reference[:, 0], reference[:, 1])
        if self.unbinned:
            histogram = self.counts["histogram"]
            aucs += auc_from_counts(histogram[:, 0], histogram[:, 1]) - aucs[0]
        return aucs.clip(0, 1)


def term_estimates(metrics: Sequence[Metric], sums: Arrays, groups: int) -> dict[str, Estimate]:
    """Return the metrics that are sums of terms, from their totals in each resample."""
    estimates = _estimates(**values_of(metrics, sums))
    counted = {name: replace(one, groups=groups) for name, one in estimates.items()}
    return within_limits(on_bases(counted, share_bases(metrics, groups)), groups)


def _estimates(**metrics: np.ndarray) -> dict[str, Estimate]:
    return {name: Estimate(float(values[0]), values[1:]) for name, values in metrics.items()}
