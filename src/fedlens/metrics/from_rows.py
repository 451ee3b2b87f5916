"""Exact metrics from one row for each image: in a simulation, and at a real site for itself."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedlens.metrics import calibration
from fedlens.metrics.classification import score
from fedlens.metrics.decisions import decide
from fedlens.metrics.held_out import HeldOutScores, Model, SiteMetrics, View, Views
from fedlens.metrics.intervals import (
    DECISION,
    FOLD,
    labels_and_probabilities,
    probability_columns,
    strata_of,
)
from fedlens.metrics.patients import by_unit
from fedlens.metrics.pooled_rows import PooledRows
from fedlens.params.evaluate import Evaluate


def log_probabilities(rows: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """Logits, less a constant for each row."""
    return np.log(labels_and_probabilities(rows, classes)[1].clip(1e-300))


def with_logits(rows: pd.DataFrame, logits: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    return rows.assign(**probability_columns(softmax(logits, axis=1), classes))


@dataclass(frozen=True)
class RowScores(HeldOutScores):
    tables: Mapping[Model, pd.DataFrame]
    """Manifest rows with `p_<class>` columns. A row's site is its `client`."""
    classes: tuple[str, ...]
    positive: str | None
    settings: Evaluate
    stored_threshold: float | None = None
    """Of a model that is scored as it was calibrated."""
    _pooled: dict[tuple[str, str], PooledRows] = field(default_factory=dict, init=False)

    @property
    def by_unit(self) -> Views:
        return super().by_unit.changed(threshold=self.stored_threshold)

    def rows(self, split: str, views: Views) -> pd.DataFrame:
        """With a decision for each."""
        parts = []
        for site, view in [*views.own.items(), (None, views.usual)]:
            rows = self._stored(view.model, split)
            chosen = ~rows["client"].isin(views.own) if site is None else rows["client"] == site
            parts.append(self.viewed(rows[chosen], view))
        return pd.concat(parts)

    def viewed(self, rows: pd.DataFrame, view: View) -> pd.DataFrame:
        classes = self.classes
        if view.temperature != 1:
            rows = with_logits(rows, log_probabilities(rows, classes) / view.temperature, classes)
        settings = self.settings.model_copy(update={"unit": view.unit})
        rows = by_unit(rows, classes, self.positive, settings)
        if DECISION in rows and view.threshold is None:  # A stored calibration has decided.
            return rows
        decided = decide(labels_and_probabilities(rows, classes)[1], self.column, view.threshold)
        return rows.assign(**{DECISION: np.array(classes)[decided]})

    def of(self, rows: pd.DataFrame) -> PooledRows:
        return PooledRows(rows, self.classes, self.positive, self.settings.resamples)

    def holding(self, split: str, model: Model = "trained") -> list[str]:
        return sorted(self._stored(model, split)["client"].unique())

    def among(self, sites: Container[str]) -> Self:
        def chosen(rows: pd.DataFrame) -> pd.DataFrame:
            return rows[rows["client"].isin([s for s in rows["client"].unique() if s in sites])]

        return replace(self, tables={model: chosen(rows) for model, rows in self.tables.items()})

    def has_ids(self, split: str) -> bool:
        return bool(self._stored("trained", split)["patient"].notna().all())

    def class_counts(self, split: str) -> np.ndarray:
        return self.of(self._stored("trained", split)).class_counts

    def pooled(self, split: str, views: Views) -> PooledRows:
        if (key := (split, views.model_dump_json())) not in self._pooled:
            self._pooled[key] = self.of(self.rows(split, views))
        return self._pooled[key]

    def own(self, split: str, views: Views, against: Views | None = None) -> dict[str, SiteMetrics]:
        others = self._by_site(split, against) if against else {}
        sites = self._by_site(split, views).items()
        return {site: own.site_metrics(others.get(site)) for site, own in sites}

    def own_values(self, split: str, views: Views) -> dict[str, dict[str, float]]:
        return {
            site: score(
                *labels_and_probabilities(own.rows, self.classes),
                self.column,
                strata_of(own.rows, FOLD),
            )
            for site, own in self._by_site(split, views).items()
        }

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
            "count for all sites together, and in no site's own row."
        ]

    def temperature(self, split: str, model: Model) -> float:
        rows = self._stored(model, split)
        labels = labels_and_probabilities(rows, self.classes)[0]
        return calibration.fit_temperature(labels, log_probabilities(rows, self.classes))

    def threshold(self, split: str, views: Views, sensitivity: float) -> float:
        labels, probabilities = labels_and_probabilities(self.rows(split, views), self.classes)
        scores = probabilities[:, self.column]
        return calibration.threshold_for(sensitivity, labels == self.column, scores)

    def _stored(self, model: Model, split: str) -> pd.DataFrame:
        rows = self.tables[model]
        return rows[rows["split"] == split]

    def _by_site(self, split: str, views: Views) -> dict[str, PooledRows]:
        rows = at_own_site(self.rows(split, views))
        return {site: self.of(own) for site, own in rows.groupby("client")}


def at_own_site(rows: pd.DataFrame) -> pd.DataFrame:
    """A group at two sites is dealt to one. A row under that site's name leaves the other's out."""
    is_own = rows["client"] == rows["site"]
    return rows[is_own | ~rows["client"].isin(rows.loc[is_own, "site"])]
