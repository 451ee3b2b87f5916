"""Exact metrics from one row for each image: in a simulation, and at a real site for itself."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fedlens.metrics import calibration
from fedlens.metrics.decisions import Arrays, ScoreCounts, loss_derivatives
from fedlens.metrics.findings import PooledFindings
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
    class_groups,
    estimate,
    estimate_terms,
    exact_values,
    gain_of,
    named,
    rare_classes,
    without_rare_classes,
)
from fedlens.metrics.masks import PooledMasks
from fedlens.metrics.numbers import Line, PooledNumbers, line_sums
from fedlens.metrics.patients import by_unit
from fedlens.metrics.results import Results
from fedlens.metrics.scores import PooledScores
from fedlens.metrics.tables import RARE
from fedlens.metrics.within_site import WITHIN_SITES, predicts_label, within_site_auc
from fedlens.params.evaluate import Evaluate
from fedlens.targets.classes import Classes
from fedlens.targets.masks import Masks
from fedlens.targets.metric import terms_of
from fedlens.targets.questions import YES_OR_NO
from fedlens.targets.target import DECISION, Target


def pooled_rows(rows: pd.DataFrame, target: Target, settings: Evaluate) -> PooledScores:
    """Return the figures of some scored rows."""
    if isinstance(target, Classes):
        return PooledRows(rows, target, settings)
    size, terms = (len(rows), rows["group"].nunique()), target.term_metrics(settings)
    if not target.questions:
        figures = estimate_terms(rows, target, settings.resamples, terms)
        if not isinstance(target, Masks):
            return PooledNumbers(figures, size, rows)
        totals = {key: a.sum() for key, a in terms_of(terms, target.cases(rows)).items()}
        return PooledMasks(figures, size, rows, target=target, settings=settings, totals=totals)
    rows = rows.astype({"group": "category"})  # So every finding has the same resamples.
    recast = {name: target.yes_or_no(rows, name) for name in target.questions}
    parts = {n: PooledRows(part, YES_OR_NO, settings) for n, part in recast.items() if len(part)}
    return PooledFindings(target, parts, size, settings.resamples, tuple(m.name for m in terms))


@dataclass(frozen=True)
class PooledRows(PooledScores):
    """Of classes or grades."""

    rows: pd.DataFrame
    target: Classes
    settings: Evaluate

    @property
    def resamples(self) -> int:
        return self.settings.resamples

    @property
    def size(self) -> tuple[int, int]:
        return len(self.rows), self.rows["group"].nunique()

    @property
    def class_counts(self) -> np.ndarray:
        return (
            self.rows["label"].value_counts().reindex(self.target.classes, fill_value=0).to_numpy()
        )

    @property
    def class_groups(self) -> np.ndarray:
        labels = self.target.encode(self.rows)
        return class_groups(labels, self.rows["group"], len(self.target.classes))

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        custom, specificity = self.target.term_metrics(self.settings), self.settings.at_specificity
        return estimate(self.rows, self.target, self.resamples, custom, specificity)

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
        return Results.of(self.rows, self.target)

    @property
    def reliability(self) -> pd.DataFrame:
        return calibration.reliability(self.rows, self.target)

    @property
    def positive_shares(self) -> tuple[float, float] | None:
        if (positive := self.target.positive) is None:
            return None
        return self.rows[f"p_{positive}"].mean(), self.rows["label"].eq(positive).mean()

    def of_class(self, column: int) -> dict[str, Estimate]:
        rows = _against_the_rest(self.rows, self.target, column)
        return estimate(rows, YES_OR_NO, self.resamples, (), self.settings.at_specificity)


def _against_the_rest(rows: pd.DataFrame, target: Classes, column: int) -> pd.DataFrame:
    """Recast the rows as a question about one class, with the same decisions."""
    labels, probabilities, predicted, _ = target.cases(rows)
    return rows.filter(["group", FOLD]).assign(
        label=np.where(labels == column, "yes", "no"),
        p_yes=probabilities[:, column],
        p_no=np.delete(probabilities, column, axis=1).sum(axis=1),
        **{DECISION: np.where(predicted == column, "yes", "no")},
    )


@dataclass(frozen=True)
class RowScores(HeldOutScores):
    tables: Mapping[Model, pd.DataFrame]
    """Manifest rows with `p_<class>` columns. A row's site is its `client`.

    Any training rows among them hold left-out scores.
    """
    target: Target
    settings: Evaluate
    _pooled: dict[tuple[str, str], PooledScores] = field(default_factory=dict, init=False)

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
        return self.target.decided(
            by_unit(self.target.calibrated(rows, view), self.target, settings)
        )

    def of(self, rows: pd.DataFrame) -> PooledScores:
        return pooled_rows(rows, self.target, self.settings)

    def compared(self, rows: pd.DataFrame) -> Estimate:
        """Return `evaluate.metric` of one site's rows, without the classes that are too rare."""
        key = self.metric.key
        return self.of(without_rare_classes(rows, self.target, key)).estimates[key]

    def site_metrics(self, rows: pd.DataFrame, against: pd.DataFrame | None = None) -> SiteMetrics:
        """Return one site's figures, and its gain over the model that scored `against`."""
        pooled, key = self.of(rows), self.metric.key
        common = pooled if (kept := self._common_classes(rows)) is rows else self.of(kept)
        averaged = filter(self.target.averages_classes, pooled.estimates)
        estimates = pooled.estimates | {name: common.estimates[name] for name in averaged}
        ours = estimates[key]
        groups = common.rarest_class_groups if self.target.averages_classes(key) else ours.groups
        gain = ours.named(key) | {"rarest_class_groups": int(groups)}
        if self.target.averages_classes(key):
            gain |= {RARE + name: 1.0 for name in rare_classes(rows, self.target)}
        if against is not None:
            change = gain_of(ours, alone := self.compared(against), self.metric)
            gain |= named({"alone": alone, "gain": change})
            gain |= {"gain_error": change.standard_error, "gain_groups": float(change.groups)}
        return SiteMetrics(
            size=pooled.size,
            rarest_class_groups=pooled.rarest_class_groups,
            has_positive=self.column is not None and bool(pooled.class_counts[self.column]),
            metrics=named(estimates),
            calibration_errors=named(pooled.calibration_errors),
            gain=gain,
        )

    def holding(self, split: str, model: Model = "trained") -> list[str]:
        return sorted(self._stored(model, split)["client"].unique())

    def holding_left_out_training(self, model: Model) -> list[str]:
        return self.holding("train", model)

    def among(self, sites: Container[str]) -> Self:
        def chosen(rows: pd.DataFrame) -> pd.DataFrame:
            return rows[rows["client"].isin([s for s in rows["client"].unique() if s in sites])]

        return replace(self, tables={model: chosen(rows) for model, rows in self.tables.items()})

    def about(self, question: str) -> Self:
        tables = {m: self.target.yes_or_no(rows, question) for m, rows in self.tables.items()}
        settings = self.target.settings_of_a_question(self.settings)
        return replace(self, tables=tables, target=YES_OR_NO, settings=settings)

    def has_ids(self, split: str) -> bool:
        return bool(self._stored("trained", split)["patient"].notna().all())

    def class_counts(self, split: str, model: Model = "trained") -> np.ndarray:
        return self.of(self._stored(model, split)).class_counts

    def pooled(self, split: str, views: ScoringSpecs) -> PooledScores:
        if (key := (split, views.model_dump_json())) not in self._pooled:
            self._pooled[key] = self.of(self.rows(split, views))
        return self._pooled[key]

    def own(
        self, split: str, views: ScoringSpecs, against: ScoringSpecs | None = None
    ) -> dict[str, SiteMetrics]:
        others = self._by_site(split, against) if against else {}
        sites = self._by_site(split, views).items()
        return {site: self.site_metrics(rows, others.get(site)) for site, rows in sites}

    def own_values(self, split: str, views: ScoringSpecs) -> dict[str, dict[str, float]]:
        return {site: self._values(rows) for site, rows in self._by_site(split, views).items()}

    def rarest_groups(self, split: str) -> dict[str, int]:
        sites = self._by_site(split, self.by_unit).items()
        return {site: min(self.target.groups_by_class(rows), default=0) for site, rows in sites}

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
        return derivatives_of(self._stored(model, split), self.target, at)

    def score_counts(self, split: str, views: ScoringSpecs) -> ScoreCounts:
        rows = self.rows(split, views)
        is_positive, scores = rows["label"] == self.positive, rows[f"p_{self.positive}"]
        return ScoreCounts.of(is_positive.to_numpy(), scores.to_numpy(), rows["group"].to_numpy())

    def line(self, split: str, view: ScoringSpec) -> Line:
        return Line.of(
            line_sums(*self.target.on_a_line(self.rows(split, ScoringSpecs(usual=view))))
        )

    def _values(self, rows: pd.DataFrame) -> dict[str, float]:
        def of(rows: pd.DataFrame) -> dict[str, float]:
            return exact_values(self.target.cases(rows), self.target, self.settings, rows.get(FOLD))

        values = of(rows)
        common = {} if (kept := self._common_classes(rows)) is rows else of(kept)
        return values | {k: v for k, v in common.items() if self.target.averages_classes(k)}

    def _common_classes(self, rows: pd.DataFrame) -> pd.DataFrame:
        return without_rare_classes(rows, self.target, "auc")

    def _stored(self, model: Model, split: str) -> pd.DataFrame:
        rows = self.tables[model]
        return rows[rows["split"].isin(("val", "train") if split == LEFT_OUT else (split,))]

    def _by_site(self, split: str, views: ScoringSpecs) -> dict[str, pd.DataFrame]:
        return dict(iter(at_own_site(self.rows(split, views)).groupby("client")))


def derivatives_of(rows: pd.DataFrame, target: Target, at: Arrays) -> Arrays:
    labels, probabilities, _, _ = target.cases(rows)
    return loss_derivatives(labels, np.log(probabilities.clip(1e-300)), at)


def at_own_site(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that count for their client's own site.

    A group at two sites is dealt to one. A row under that site's name leaves the other's out.
    """
    is_own = rows["client"] == rows["site"]
    return rows[is_own | ~rows["client"].isin(rows.loc[is_own, "site"])]
