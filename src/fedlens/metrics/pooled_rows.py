"""Exact metrics of one set of scored rows, with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedlens.metrics import calibration
from fedlens.metrics.held_out import SiteMetrics
from fedlens.metrics.intervals import (
    DECISION,
    FOLD,
    Estimate,
    estimate,
    named,
    predicted_classes,
    rare_classes,
    without_rare_classes,
)
from fedlens.metrics.metric import Metric
from fedlens.metrics.results import Results
from fedlens.metrics.tables import RARE
from fedlens.metrics.within_site import WITHIN_SITES, predicts_label, within_site_auc


@dataclass(frozen=True)
class PooledRows:
    rows: pd.DataFrame
    classes: tuple[str, ...]
    positive: str | None
    resamples: int
    own: tuple[Metric, ...] = ()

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
        return estimate(self.rows, self.classes, self.positive, self.resamples, self.own)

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

    @property
    def compared(self) -> "PooledRows":
        """Without the classes that are too rare to compare two models on."""
        rows = without_rare_classes(self.rows)
        return self if len(rows) == len(self.rows) else replace(self, rows=rows)

    def gain_over(self, against: "PooledRows | None") -> dict[str, float]:
        """This site's part of the gain table, with what the mean over sites needs."""
        compared = self.compared
        auc = compared.estimates["auc"]
        found = auc.named("auc") | {"rarest_class_groups": compared.rarest_class_groups}
        found |= {RARE + name: 1.0 for name in rare_classes(self.rows)}
        if against:
            alone = against.compared.estimates["auc"]
            gain = auc - alone
            found |= named({"alone": alone, "gain": gain})
            found |= {"gain_error": gain.standard_error, "gain_groups": float(gain.groups)}
        return found

    def site_metrics(self, against: "PooledRows | None" = None) -> SiteMetrics:
        return SiteMetrics(
            size=self.size,
            rarest_class_groups=self.rarest_class_groups,
            has_positive=bool(self.rows["label"].eq(self.positive).any()),
            metrics=named(self.estimates),
            calibration_errors=named(self.calibration_errors),
            gain=self.gain_over(against),
        )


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
