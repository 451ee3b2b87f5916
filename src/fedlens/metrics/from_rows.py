"""Exact metrics from one row for each image: in a simulation, and at a real site for itself."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedlens.metrics.classification import weighted_metrics
from fedlens.metrics.decisions import ScoreCounts, decided, log_probabilities
from fedlens.metrics.held_out import LEFT_OUT, HeldOutScores, Model, SiteMetrics, View, Views
from fedlens.metrics.intervals import (
    FOLD,
    labels_and_probabilities,
    predicted_classes,
    probability_columns,
    strata_of,
)
from fedlens.metrics.metric import Cases, own_metrics, terms_of, values_of
from fedlens.metrics.patients import by_unit
from fedlens.metrics.pooled_rows import PooledRows
from fedlens.metrics.scaling import Arrays, loss_derivatives
from fedlens.params.evaluate import Evaluate


def with_logits(rows: pd.DataFrame, logits: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    return rows.assign(**probability_columns(softmax(logits, axis=1), classes))


@dataclass(frozen=True)
class RowScores(HeldOutScores):
    tables: Mapping[Model, pd.DataFrame]
    """Manifest rows with `p_<class>` columns. A row's site is its `client`.

    Any training rows among them hold left-out scores.
    """
    classes: tuple[str, ...]
    positive: str | None
    settings: Evaluate
    _pooled: dict[tuple[str, str], PooledRows] = field(default_factory=dict, init=False)

    def rows(self, split: str, views: Views) -> pd.DataFrame:
        """With a decision for each."""
        parts = []
        for site, view in [*views.own.items(), (None, views.usual)]:
            rows = self._stored(view.model, split)
            chosen = ~rows["client"].isin(views.own) if site is None else rows["client"] == site
            parts.append(self.viewed(rows[chosen], view))
        return pd.concat(parts)

    def viewed(self, rows: pd.DataFrame, view: View) -> pd.DataFrame:
        settings = self.settings.model_copy(update={"unit": view.unit})
        rows = by_unit(view.applied_to(rows, self.classes), self.classes, self.positive, settings)
        return decided(rows, self.classes, self.positive)

    def of(self, rows: pd.DataFrame) -> PooledRows:
        return PooledRows(
            rows,
            self.classes,
            self.positive,
            self.settings.resamples,
            own_metrics(self.settings.metrics),
        )

    def holding(self, split: str, model: Model = "trained") -> list[str]:
        return sorted(self._stored(model, split)["client"].unique())

    def holding_left_out_training(self, model: Model) -> list[str]:
        return self.holding("train", model)

    def among(self, sites: Container[str]) -> Self:
        def chosen(rows: pd.DataFrame) -> pd.DataFrame:
            return rows[rows["client"].isin([s for s in rows["client"].unique() if s in sites])]

        return replace(self, tables={model: chosen(rows) for model, rows in self.tables.items()})

    def has_ids(self, split: str) -> bool:
        return bool(self._stored("trained", split)["patient"].notna().all())

    def class_counts(self, split: str, model: Model = "trained") -> np.ndarray:
        return self.of(self._stored(model, split)).class_counts

    def pooled(self, split: str, views: Views) -> PooledRows:
        if (key := (split, views.model_dump_json())) not in self._pooled:
            self._pooled[key] = self.of(self.rows(split, views))
        return self._pooled[key]

    def own(self, split: str, views: Views, against: Views | None = None) -> dict[str, SiteMetrics]:
        others = self._by_site(split, against) if against else {}
        sites = self._by_site(split, views).items()
        return {site: own.site_metrics(others.get(site)) for site, own in sites}

    def own_values(self, split: str, views: Views) -> dict[str, dict[str, float]]:
        return {site: self._values(own.rows) for site, own in self._by_site(split, views).items()}

    def rarest_groups(self, split: str) -> dict[str, int]:
        sites = self._by_site(split, self.by_unit).items()
        return {site: own.rarest_class_groups for site, own in sites}

    @property
    def notes(self) -> list[str]:
        rows = pd.concat([self._stored("trained", split) for split in ("val", "test")])
        if not (count := len(rows) - len(at_own_site(rows))):
            return []
        return [
            f"{count:,} held-out image(s) share a patient or a duplicate with another site. They "
            "count in the pooled metrics, and in no site's own row."
        ]

    def loss_derivatives(self, split: str, model: Model, at: Arrays) -> Arrays:
        return derivatives_of(self._stored(model, split), self.classes, at)

    def score_counts(self, split: str, views: Views) -> ScoreCounts:
        rows = self.rows(split, views)
        is_positive, scores = rows["label"] == self.positive, rows[f"p_{self.positive}"]
        return ScoreCounts.of(is_positive.to_numpy(), scores.to_numpy(), rows["group"].to_numpy())

    def _values(self, rows: pd.DataFrame) -> dict[str, float]:
        labels, probabilities = labels_and_probabilities(rows, self.classes)
        predicted, weights = predicted_classes(rows, self.classes), np.ones((1, len(rows)))
        folds, own = strata_of(rows, FOLD), own_metrics(self.settings.metrics)
        terms = terms_of(own, Cases(labels, probabilities, predicted, self.column))
        found = weighted_metrics(labels, probabilities, weights, self.column, predicted, folds)
        found |= values_of(own, {key: weights @ values for key, values in terms.items()})
        return {name: float(values[0]) for name, values in found.items()}

    def _stored(self, model: Model, split: str) -> pd.DataFrame:
        rows = self.tables[model]
        return rows[rows["split"].isin(("val", "train") if split == LEFT_OUT else (split,))]

    def _by_site(self, split: str, views: Views) -> dict[str, PooledRows]:
        rows = at_own_site(self.rows(split, views))
        return {site: self.of(own) for site, own in rows.groupby("client")}


def derivatives_of(rows: pd.DataFrame, classes: Sequence[str], at: Arrays) -> Arrays:
    labels = labels_and_probabilities(rows, classes)[0]
    return loss_derivatives(labels, log_probabilities(rows, classes), at)


def at_own_site(rows: pd.DataFrame) -> pd.DataFrame:
    """A group at two sites is dealt to one. A row under that site's name leaves the other's out."""
    is_own = rows["client"] == rows["site"]
    return rows[is_own | ~rows["client"].isin(rows.loc[is_own, "site"])]
