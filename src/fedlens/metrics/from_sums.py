"""Metrics of all sites together, with intervals, from the totals of `site_sums.py` alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedlens.metrics.bounds import IntervalModel, auc_basis, bases, share_bases
from fedlens.metrics.calibration import ece_of
from fedlens.metrics.intervals import Estimate, on_bases
from fedlens.metrics.results import Results
from fedlens.metrics.site_sums import Arrays
from fedlens.metrics.validation_counts import BINS, cells, coarse_histogram
from fedlens.metrics.within_site import WITHIN_SITES, is_inflated
from fedlens.targets.classification import (
    auc_from_counts,
    confusion_metrics,
    defined_mean,
    ranked_classes,
    ratio,
)
from fedlens.targets.metric import Metric, values_of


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
class PooledSums:
    counts: Arrays
    sums: Arrays
    reference: np.ndarray
    unbinned: bool
    """Whether the histogram is exact, as it is in a secure sum."""
    classes: tuple[str, ...]
    positive: int | None
    groups: int
    sites: int
    own: tuple[Metric, ...] = ()

    @property
    def size(self) -> tuple[int, int]:
        return int(self.confusion.sum()), self.groups

    @property
    def class_counts(self) -> np.ndarray:
        return self.confusion.sum(axis=1)

    @property
    def rarest_class_groups(self) -> int:
        return int(self._class_groups[self._class_groups > 0].min())

    @property
    def _class_groups(self) -> np.ndarray:
        return np.rint(self.counts["groups"])

    @property
    def confusion(self) -> np.ndarray:
        return np.rint(self.counts["confusion"]).astype(int)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        errors = self.sums["errors"]
        by_name = _estimates(
            auc=defined_mean(self._aucs[:, self._ranked], axis=1),
            **confusion_metrics(self.sums["confusion"], self.positive),
            loss=errors[:, 1] / errors[:, 0],
        )
        for name, one in _estimates(**values_of(self.own, self.sums)).items():
            by_name[name] = replace(one, groups=self.groups)
        known = bases(self.confusion, self._class_groups, self.groups, self.positive)
        return on_bases(by_name, known | share_bases(self.own, self.groups))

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
            **confusion_metrics(sides.T @ self.sums["confusion"] @ sides, positive=1),
            loss=losses[:, 1 + column] / losses[:, 0],
        )
        sizes = (sides.T @ self.confusion @ sides, self._class_groups @ sides, self.groups)
        return on_bases(by_name, bases(*sizes, positive=1))

    @property
    def within_aucs(self) -> dict[str, Estimate]:
        ranks = self.sums["ranks"][:, self._ranked]
        within = defined_mean(ratio(ranks[..., 5], ranks[..., 4]), axis=1)
        estimates = on_bases(_estimates(site=within), {"site": auc_basis(self._class_groups)})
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
        return ranked_classes(len(self.confusion))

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


def _estimates(**metrics: np.ndarray) -> dict[str, Estimate]:
    return {name: Estimate(float(values[0]), values[1:]) for name, values in metrics.items()}
