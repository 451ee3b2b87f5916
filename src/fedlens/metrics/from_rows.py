"""Exact metrics from one row for each image: in a simulation, and at a real site for itself."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fedlens.metrics import calibration
from fedlens.metrics.decisions import (
    Arrays,
    ScoreCounts,
    decided,
    log_probabilities,
    loss_derivatives,
)
from fedlens.metrics.held_out import (
    LEFT_OUT,
    HeldOutScores,
    Model,
    ScoringSpec,
    ScoringSpecs,
    SiteMetrics,
)
from fedlens.metrics.intervals import (
    FOLD,
    Estimate,
    estimate,
    labels_and_probabilities,
    named,
    predicted_classes,
    rare_classes,
    strata_of,
    without_rare_classes,
)
from fedlens.metrics.patients import by_unit
from fedlens.metrics.results import Results
from fedlens.metrics.tables import RARE
from fedlens.metrics.within_site import WITHIN_SITES, predicts_label, within_site_auc
from fedlens.params.evaluate import Evaluate
from fedlens.targets.metric import Metric, custom_metrics
from fedlens.targets.target import DECISION, Target


@dataclass(frozen=True)
class PooledRows:
    rows: pd.DataFrame
    target: Target
    resamples: int
    own: tuple[Metric, ...] = ()

    @property
    def size(self) -> tuple[int, int]:
        return len(self.rows), self.rows["group"].nunique()

    @property
    def class_counts(self) -> np.ndarray:
        return (
            self.rows["label"].value_counts().reindex(self.target.classes, fill_value=0).to_numpy()
        )

    @property
    def rarest_class_groups(self) -> int:
        return int(min(self.rows.groupby("label")["group"].nunique(), default=0))

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return estimate(self.rows, self.target, self.resamples, self.own)

    @cached_property
    def calibration_errors(self) -> dict[str, Estimate]:
        return calibration.calibration_errors(self.rows, self.target, self.resamples)

    @property
    def within_aucs(self) -> dict[str, Estimate]:
        rows = self.rows
        holders = ["site", "client"] if (rows["site"] != rows["client"]).any() else ["site"]
        return {
            holder: within_site_auc(rows, rows[holder], self.target.classes, self.resamples)
            for holder in holders
            if rows[holder].nunique() > 1
        }

    @cached_property
    def headline(self) -> dict[str, Estimate]:
        rows = self.rows
        for holder in ("site", "client"):
            if predicts_label(rows, holder):
                within = within_site_auc(rows, rows[holder], self.target.classes, self.resamples)
                return {WITHIN_SITES: within}
        return {}

    @property
    def results(self) -> Results:
        return Results.of(self.rows, self.target.classes)

    @property
    def reliability(self) -> pd.DataFrame:
        return calibration.reliability(self.rows, self.target)

    @property
    def positive_shares(self) -> tuple[float, float] | None:
        if (positive := self.target.positive) is None:
            return None
        return self.rows[f"p_{positive}"].mean(), self.rows["label"].eq(positive).mean()

    def of_class(self, column: int) -> dict[str, Estimate]:
        rows = _against_the_rest(self.rows, self.target.classes, self.target.classes[column])
        return estimate(rows, Target(("rest", "this"), "this"), self.resamples)

    @property
    def compared(self) -> "PooledRows":
        """The scores without the classes that are too rare to compare two models on."""
        rows = without_rare_classes(self.rows)
        return self if len(rows) == len(self.rows) else replace(self, rows=rows)

    def gain_over(self, against: "PooledRows | None") -> dict[str, float]:
        """Return this site's part of the gain table, with what the mean over sites needs."""
        compared = self.compared
        auc = compared.estimates["auc"]
        figures = auc.named("auc") | {"rarest_class_groups": compared.rarest_class_groups}
        figures |= {RARE + name: 1.0 for name in rare_classes(self.rows)}
        if against:
            alone = against.compared.estimates["auc"]
            gain = auc - alone
            figures |= named({"alone": alone, "gain": gain})
            figures |= {"gain_error": gain.standard_error, "gain_groups": float(gain.groups)}
        return figures

    def site_metrics(self, against: "PooledRows | None" = None) -> SiteMetrics:
        return SiteMetrics(
            size=self.size,
            rarest_class_groups=self.rarest_class_groups,
            has_positive=bool(self.rows["label"].eq(self.target.positive).any()),
            metrics=named(self.estimates),
            calibration_errors=named(self.calibration_errors),
            gain=self.gain_over(against),
        )


def _against_the_rest(rows: pd.DataFrame, classes: Sequence[str], name: str) -> pd.DataFrame:
    """Recast the rows with the classes `rest` and `this`, and the same decisions."""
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


@dataclass(frozen=True)
class RowScores(HeldOutScores):
    tables: Mapping[Model, pd.DataFrame]
    """Manifest rows with `p_<class>` columns. A row's site is its `client`.

    Any training rows among them hold left-out scores.
    """
    target: Target
    settings: Evaluate
    _pooled: dict[tuple[str, str], PooledRows] = field(default_factory=dict, init=False)

    def rows(self, split: str, views: ScoringSpecs) -> pd.DataFrame:
        """Return a split's rows as these views read them, with a decision for each."""
        parts = []
        for site, view in [*views.own.items(), (None, views.usual)]:
            rows = self._stored(view.model, split)
            chosen = ~rows["client"].isin(views.own) if site is None else rows["client"] == site
            parts.append(self.viewed(rows[chosen], view))
        return pd.concat(parts)

    def viewed(self, rows: pd.DataFrame, view: ScoringSpec) -> pd.DataFrame:
        settings = self.settings.model_copy(update={"unit": view.unit})
        rows = by_unit(view.applied_to(rows, self.classes), self.target, settings)
        return decided(rows, self.target)

    def of(self, rows: pd.DataFrame) -> PooledRows:
        return PooledRows(
            rows,
            self.target,
            self.settings.resamples,
            custom_metrics(self.settings.metrics),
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

    def pooled(self, split: str, views: ScoringSpecs) -> PooledRows:
        if (key := (split, views.model_dump_json())) not in self._pooled:
            self._pooled[key] = self.of(self.rows(split, views))
        return self._pooled[key]

    def own(
        self, split: str, views: ScoringSpecs, against: ScoringSpecs | None = None
    ) -> dict[str, SiteMetrics]:
        others = self._by_site(split, against) if against else {}
        sites = self._by_site(split, views).items()
        return {site: scores.site_metrics(others.get(site)) for site, scores in sites}

    def own_values(self, split: str, views: ScoringSpecs) -> dict[str, dict[str, float]]:
        return {
            site: self._values(scores.rows) for site, scores in self._by_site(split, views).items()
        }

    def rarest_groups(self, split: str) -> dict[str, int]:
        sites = self._by_site(split, self.by_unit).items()
        return {site: scores.rarest_class_groups for site, scores in sites}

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

    def score_counts(self, split: str, views: ScoringSpecs) -> ScoreCounts:
        rows = self.rows(split, views)
        is_positive, scores = rows["label"] == self.positive, rows[f"p_{self.positive}"]
        return ScoreCounts.of(is_positive.to_numpy(), scores.to_numpy(), rows["group"].to_numpy())

    def _values(self, rows: pd.DataFrame) -> dict[str, float]:
        cases, custom = self.target.cases(rows), custom_metrics(self.settings.metrics)
        found = self.target.metrics(cases, np.ones((1, len(rows))), strata_of(rows, FOLD), custom)
        return {name: float(values[0]) for name, values in found.items()}

    def _stored(self, model: Model, split: str) -> pd.DataFrame:
        rows = self.tables[model]
        return rows[rows["split"].isin(("val", "train") if split == LEFT_OUT else (split,))]

    def _by_site(self, split: str, views: ScoringSpecs) -> dict[str, PooledRows]:
        rows = at_own_site(self.rows(split, views))
        return {site: self.of(part) for site, part in rows.groupby("client")}


def derivatives_of(rows: pd.DataFrame, classes: Sequence[str], at: Arrays) -> Arrays:
    labels = labels_and_probabilities(rows, classes)[0]
    return loss_derivatives(labels, log_probabilities(rows, classes), at)


def at_own_site(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that count for their client's own site.

    A group at two sites is dealt to one. A row under that site's name leaves the other's out.
    """
    is_own = rows["client"] == rows["site"]
    return rows[is_own | ~rows["client"].isin(rows.loc[is_own, "site"])]
