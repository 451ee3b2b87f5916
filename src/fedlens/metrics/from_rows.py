"""Exact metrics from one row for each image: in a simulation, and at a real site for itself."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedlens.metrics import calibration
from fedlens.metrics.classification import decide, score
from fedlens.metrics.held_out import HeldOutScores, Model, SiteMetrics, View, Views
from fedlens.metrics.intervals import (
    DECISION,
    FOLD,
    Estimate,
    estimate,
    labels_and_probabilities,
    named,
    predicted_classes,
    probability_columns,
    strata_of,
)
from fedlens.metrics.patients import by_unit
from fedlens.metrics.results import Results
from fedlens.metrics.within_site import WITHIN_SITES, predicts_label, within_site_auc
from fedlens.params.evaluate import Evaluate


def log_probabilities(rows: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """Logits, less a constant for each row."""
    return np.log(labels_and_probabilities(rows, classes)[1].clip(1e-300))


def with_logits(rows: pd.DataFrame, logits: np.ndarray, classes: Sequence[str]) -> pd.DataFrame:
    return rows.assign(**probability_columns(softmax(logits, axis=1), classes))


@dataclass(frozen=True)
class PooledRows:
    rows: pd.DataFrame
    classes: tuple[str, ...]
    positive: str | None
    resamples: int

    @property
    def size(self) -> tuple[int, int]:
        return len(self.rows), self.rows["group"].nunique()

    @property
    def class_counts(self) -> np.ndarray:
        return self.rows["label"].value_counts().reindex(self.classes, fill_value=0).to_numpy()

    @property
    def rarest_class_groups(self) -> int:
        return int(min(self.rows.groupby("label")["group"].nunique(), default=0))

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return estimate(self.rows, self.classes, self.positive, self.resamples)

    @cached_property
    def calibration_errors(self) -> dict[str, Estimate]:
        scoring = (self.rows, self.classes, self.positive, self.resamples)
        return calibration.calibration_errors(*scoring)

    @property
    def within_aucs(self) -> dict[str, Estimate]:
        rows = self.rows
        holders = ["site", "client"] if (rows["site"] != rows["client"]).any() else ["site"]
        return {
            holder: within_site_auc(rows, rows[holder], self.classes, self.resamples)
            for holder in holders
            if rows[holder].nunique() > 1
        }

    @cached_property
    def headline(self) -> dict[str, Estimate]:
        rows = self.rows
        for holder in ("site", "client"):
            if predicts_label(rows, holder):
                within = within_site_auc(rows, rows[holder], self.classes, self.resamples)
                return {WITHIN_SITES: within}
        return {}

    @property
    def results(self) -> Results:
        return Results.of(self.rows, self.classes)

    @property
    def reliability(self) -> pd.DataFrame:
        return calibration.reliability(self.rows, self.classes, self.positive)

    @property
    def positive_shares(self) -> tuple[float, float] | None:
        if (positive := self.positive) is None:
            return None
        return self.rows[f"p_{positive}"].mean(), self.rows["label"].eq(positive).mean()

    def of_class(self, column: int) -> dict[str, Estimate]:
        rows = _against_the_rest(self.rows, self.classes, self.classes[column])
        return estimate(rows, ("rest", "this"), "this", self.resamples)

    def site_metrics(self, against: "PooledRows | None" = None) -> SiteMetrics:
        gain = {}
        if against:
            alone = against.estimates["auc"]
            gain = named({"alone": alone, "gain": self.estimates["auc"] - alone})
        return SiteMetrics(
            size=self.size,
            rarest_class_groups=self.rarest_class_groups,
            has_positive=bool(self.rows["label"].eq(self.positive).any()),
            metrics=named(self.estimates),
            calibration_errors=named(self.calibration_errors),
            gain=gain,
        )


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


def _against_the_rest(rows: pd.DataFrame, classes: Sequence[str], name: str) -> pd.DataFrame:
    """As a problem with the classes `rest` and `this`, and the same decisions."""
    predicted = predicted_classes(rows, classes) == classes.index(name)
    return pd.DataFrame(
        {
            **rows.filter(["group", FOLD]),
            "label": np.where(rows["label"] == name, "this", "rest"),
            DECISION: np.where(predicted, "this", "rest"),
            "p_this": rows[f"p_{name}"],
            "p_rest": rows[[f"p_{other}" for other in classes if other != name]].sum(axis=1),
        }
    )
