"""A stored run's metrics, as it was trained: pooled, by site, class, patient and subgroup."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedlens.data.cohort import Cohort
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.choice import SPLIT_NAMES, held_out_split
from fedlens.evaluation.feature_map import embed, sample_evenly
from fedlens.evaluation.stored_model import StoredModel, by_model
from fedlens.evaluation.subgroups import subgroups
from fedlens.experiments.baselines import Comparison, compare, same_cohort
from fedlens.experiments.run import Run
from fedlens.metrics.intervals import Estimate, estimate, probability_columns
from fedlens.metrics.patients import by_unit
from fedlens.metrics.results import Results, results_by_split
from fedlens.metrics.tables import COLUMNS, against_the_rest, at_prevalence, score_rows
from fedlens.metrics.within_site import inflation_warnings, within_site_auc
from fedlens.params.evaluate import Evaluate

MOST_OWN_MODELS = 12
FEDERATED = "this run"


@dataclass(frozen=True, repr=False)
class Evaluation:
    run: Run

    @property
    def settings(self) -> Evaluate:
        return self.run.params.evaluate

    @cached_property
    def split(self) -> str:
        """`test`; or, where the run has none, `external` or `val`."""
        return held_out_split(self.run.predictions)

    @cached_property
    def scored(self) -> pd.DataFrame:
        """All predictions, by `evaluate.unit`."""
        return self.run.scored()

    @cached_property
    def rows(self) -> pd.DataFrame:
        return self.scored[self.scored["split"] == self.split]

    @cached_property
    def sites(self) -> dict[str, pd.DataFrame]:
        return _by_site(self.scored, self.split)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each `scope`, `name` and `metric`: its value and interval, or a `reason`."""
        return pd.DataFrame([row for rows in self._scores() for row in rows], columns=COLUMNS)

    @cached_property
    def results(self) -> dict[str, Results]:
        """By split: the ROC curves and the confusion matrix."""
        return results_by_split(self.scored, self.run.bundle.classes)

    @cached_property
    def worst_site(self) -> pd.Series | None:
        """The row of `metrics` with the lowest defined AUC, where two sites have one."""
        aucs = self.metrics.query("scope == 'site' and metric == 'auc'").dropna(subset="value")
        return aucs.loc[aucs["value"].idxmin()] if len(aucs) > 1 else None

    @cached_property
    def warnings(self) -> list[str]:
        found = [*self._inflation()]
        if self.split == "val":
            found.append(
                "This run has no test images. Its validation images may have chosen the round and "
                "the calibration, so these figures are optimistic."
            )
        return found

    @cached_property
    def comparison(self) -> Comparison:
        """Each site's gain over training alone. It trains the baselines that are not stored."""
        return compare(self.run)

    @cached_property
    def cross_site(self) -> pd.DataFrame:
        """The AUC of each site's own `model`, and of this run's, on each `site`."""
        alone, classes = self.comparison.runs.get("alone"), self.run.bundle.classes
        owners = alone.bundle.clients[:MOST_OWN_MODELS] if alone else ()
        images = self.run.manifest[self.run.manifest["split"].isin((self.split, "external"))]
        by_owner = {}
        for owner in owners:
            probabilities = softmax(StoredModel(alone or self.run, owner).logits(images), axis=1)
            columns = probability_columns(probabilities, classes)
            by_owner[f"{owner} alone"] = _by_site(
                self._by_unit(images.assign(**columns)), self.split
            )
        if by_owner and alone != self.run:
            by_owner[FEDERATED] = self.sites
        return pd.DataFrame(
            {"model": model, "site": site, **self.estimate(rows)["auc"].named("auc")}
            for model, sites in by_owner.items()
            for site, rows in sites.items()
            if site in owners or site.endswith("(external)")
        )

    @cached_property
    def feature_map(self) -> pd.DataFrame:
        """A t-SNE of the trained model's penultimate features: manifest rows with `x` and `y`."""
        # Each point is one image's features with no noise, so under DP no training image is drawn.
        rows = self.run.predictions if self.run.bundle.privacy else self.run.manifest
        parts = list(by_model(self.run, sample_evenly(rows, "client")))
        features = [StoredModel(self.run, client).features(rows) for client, rows in parts]
        return embed(pd.concat(rows for _, rows in parts), np.concatenate(features))

    @cached_property
    def cohort(self) -> Cohort:
        """The run's data, read again for the audit."""
        return same_cohort(self.run)

    @property
    def calibration(self) -> Calibrated | None:
        """The one that the bundle holds."""
        return Calibrated.stored(self.run)

    def estimate(self, rows: pd.DataFrame) -> dict[str, Estimate]:
        bundle = self.run.bundle
        return estimate(rows, bundle.classes, bundle.positive, self.settings.resamples)

    def _by_unit(self, rows: pd.DataFrame, unit: str | None = None) -> pd.DataFrame:
        bundle, settings = (
            self.run.bundle,
            self.settings.model_copy(update={"unit": unit or self.settings.unit}),
        )
        return by_unit(rows, bundle.classes, bundle.positive, settings)

    def _scores(self) -> Iterator[list[list[object]]]:
        bundle, settings = self.run.bundle, self.settings

        def scores(scope: str, name: str, rows: pd.DataFrame) -> list[list[object]]:
            return score_rows(scope, name, rows, self.estimate(rows), bundle.positive)

        for split, name in SPLIT_NAMES.items():
            if len(rows := self.scored[self.scored["split"] == split]):
                yield scores("pooled", name, rows)
        for site, rows in self.sites.items():
            yield scores("site", site, rows)
        for name in bundle.classes:
            rows = against_the_rest(self.rows, bundle.classes, name)
            found = estimate(rows, ("rest", "this"), "this", settings.resamples)
            yield score_rows("class", name, rows, found, "this")
        images = self.run.predictions[self.run.predictions["split"] == self.split]
        if images["patient"].notna().all():
            for unit in ("image", "patient"):
                yield scores("unit", unit, self._by_unit(images, unit))
        for column, values in subgroups(images, settings.subgroups).items():
            # Divided before pooling: a view or a side differs between one patient's images.
            for value, rows in images.groupby(values):
                name = f"{column.removeprefix('sheet_')}: {value}"
                yield scores("subgroup", name, self._by_unit(rows))
        if settings.prevalence:
            found = at_prevalence(self.estimate(self.rows), settings.prevalence)
            if self.rows["label"].eq(bundle.positive).nunique() == 2:
                name = f"{settings.prevalence:g}"
                yield score_rows("prevalence", name, self.rows, found, bundle.positive)

    def _inflation(self) -> Iterable[str]:
        rows, pooled = self.rows, self.estimate(self.rows)["auc"]
        columns = ["site", "client"] if (rows["site"] != rows["client"]).any() else ["site"]
        for column in (c for c in columns if rows[c].nunique() > 1):
            within = within_site_auc(
                rows, rows[column], self.run.bundle.classes, self.settings.resamples
            )
            yield from inflation_warnings(pooled, within, column)

    def __repr__(self) -> str:
        return f"Evaluation of {self.run!r}"


def _by_site(scored: pd.DataFrame, split: str) -> dict[str, pd.DataFrame]:
    own = scored[(scored["split"] == split) & (scored["split"] != "external")]
    external = scored[scored["split"] == "external"].groupby("site")
    return dict(iter(own.groupby("client"))) | {f"{n} (external)": rows for n, rows in external}
