"""A stored run's metrics, as its model is served: pooled, by site, class, patient and subgroup."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.display.plots.explanations import OutlinedCase
from fedlens.display.result import Result
from fedlens.evaluation.attacks.audit import Membership, audit_membership
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.cases import best_middle_worst, outlined
from fedlens.evaluation.choice import held_out_split
from fedlens.evaluation.fairness import (
    Subgroups,
    all_gaps,
    named_subgroups,
)
from fedlens.evaluation.feature_map import sample_evenly, with_tsne
from fedlens.evaluation.lesions import summarize
from fedlens.evaluation.stored_model import StoredModel, by_model
from fedlens.evaluation.subgroups import FEWEST_GROUPS, subgroups
from fedlens.experiments.baselines import Comparison, compare, same_cohort
from fedlens.experiments.run import Run
from fedlens.metrics.from_rows import RowScores, at_own_site
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.patients import by_unit
from fedlens.metrics.results import Results
from fedlens.metrics.scores import PooledScores
from fedlens.metrics.tables import (
    metric_table,
    pooling_warnings,
    results_of,
    site_label,
    too_few_notes,
)
from fedlens.models.adjustment import is_measured, read_calibration, rule_in_words
from fedlens.params.evaluate import Evaluate
from fedlens.storage.files import staged, writing
from fedlens.targets.rule import DecisionRule

MOST_OWN_MODELS, _MOST_SITES_SHOWN = 12, 8
FEDERATED = "this run"
LESIONS = "lesions.parquet"


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """A stored run's metrics, at its model's operating point.

    Attributes:
        run, settings: The run, and its `evaluate` section with any overrides.
        split: `test`; or, where the run has none, `external` or `val`.
        metrics: One row for each `scope`, `name` and `metric`, with `value`, `low` and `high`.
        worst_site, warnings: What to read beside them.
        comparison, cross_site: Each site's gain, and its own model's figure at the other sites.
        gaps: Between the subgroups of each column of the label sheet, with intervals.
        lesions: Where there are masks: pointing, Dice, IoU, and the AUC with the lesion hidden.
        cases: In a study of masks, each site's best, middle and worst case, with its outlines.
        calibration: The one that the bundle holds, if any.
        results, feature_map: ROC curves with confusion matrices, and a t-SNE.
    """

    run: Run

    @property
    def settings(self) -> Evaluate:
        return self.run.params.evaluate

    @cached_property
    def split(self) -> str:
        """The split that is reported: `test` or, where the run has none, `external` or `val`."""
        return held_out_split(self.run.predictions)

    @cached_property
    def scored(self) -> pd.DataFrame:
        """All predictions, by `evaluate.unit`."""
        bundle = self.run.bundle
        return by_unit(self.run.out_of_fold, bundle.target, self.settings)

    @cached_property
    def rows(self) -> pd.DataFrame:
        return self.scored[self.scored["split"] == self.split]

    @cached_property
    def sites(self) -> dict[str, pd.DataFrame]:
        return _by_site(self.scored, self.split)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each `scope`, `name` and `metric`: its value and interval, or a `reason`."""
        return metric_table(self._scores, named_subgroups(self._subgroups))

    @cached_property
    def gaps(self) -> pd.DataFrame:
        """For each `column` and `metric`: a `subgroup` minus its `reference`, with an interval.

        `question` names a finding or a cut of the grades, and is empty for the whole target.
        """
        target = self.run.bundle.target

        def of_question(name: str) -> Subgroups:
            return self._by_subgroup(
                partial(target.yes_or_no, question=name), self._scores.about(name)
            )

        return all_gaps(target, self.run.metric.key, self._subgroups, of_question)

    @cached_property
    def results(self) -> dict[str, Results]:
        """The ROC curves and the confusion matrix of each split."""
        return results_of(self._scores)

    @cached_property
    def membership(self) -> Membership:
        """The attacks on the model's predictions and files."""
        return audit_membership(self.run, replies=False)

    @cached_property
    def worst_site(self) -> pd.Series | None:
        """The row of `metrics` with the worst `evaluate.metric`, where two sites have one."""
        metric, rows = self.run.metric, self.metrics.query("scope == 'site'").dropna(subset="value")
        rows = rows[rows["metric"] == metric.key]
        return rows.loc[(metric.sign * rows["value"]).idxmin()] if len(rows) > 1 else None

    @property
    def folds(self) -> int:
        """The number of folds that the figures cover."""
        return len(self.run.folds)

    @cached_property
    def warnings(self) -> list[str]:
        sentences = [*self._score_warnings()]
        if self.run.params.data.split.folds and self.folds == 1:
            more = "" if self.run.deployed else " fedlens.compare trains the others."
            sentences.append(f"These figures are of one fold.{more}")
        if self.split == "val":
            sentences.append(
                "This run has no test images. Its validation images may have chosen the round and "
                "the calibration, so these figures are optimistic."
            )
        return sentences

    @cached_property
    def comparison(self) -> Comparison:
        """Each site's gain over training alone. It trains the baselines that are not stored."""
        return compare(self.run)

    @cached_property
    def cross_site(self) -> pd.DataFrame:
        """The `evaluate.metric` of each site's own `model`, and of this run's, on each `site`."""
        alone = self.comparison.runs.get("alone")
        owners = alone.bundle.clients[:MOST_OWN_MODELS] if alone else ()
        images = self.run.manifest[self.run.manifest["split"].isin((self.split, "external"))]
        by_owner, target, key = {}, self.run.bundle.target, self.run.metric.key
        for owner in owners:
            scored = target.with_scores(
                images, StoredModel(alone or self.run, owner).scores(images)
            )
            if key != "auc" and alone and (stored := read_calibration(alone.model_dir)):
                scored = target.calibrated(scored, stored[1].get(owner, DecisionRule()))
            by_owner[f"{owner} alone"] = _by_site(self._by_unit(scored), self.split)
        if by_owner and alone != self.run:
            by_owner[FEDERATED] = _by_site(self.run.scored(), self.split)
        return pd.DataFrame(
            {"model": model, "site": site, **self._scores.compared(rows).named(key)}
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
        return with_tsne(pd.concat(rows for _, rows in parts), np.concatenate(features))

    @cached_property
    def lesions(self) -> pd.DataFrame:
        """The `value`, `low`, `high` and `images` of each `measure` against the masks.

        `images_of` is the split, or an external set. Each image's scores are stored with the run.
        """
        run, file = self.run, self.run.folder / LESIONS
        rows = run.predictions[run.predictions["split"].isin((self.split, "external"))]
        if rows["masks"].isna().all() or run.params.segments:
            return pd.DataFrame()
        if not file.exists():
            names = rows["site"].map(partial(site_label, split="external"))
            rows = rows.assign(images_of=names.where(rows["split"] == "external", self.split))
            parts = [
                model.against_masks(part).assign(images_of=name)
                for model, served in self._models(rows)
                for name, part in served.groupby("images_of")
            ]
            with writing(run.folder), staged(file) as scratch:
                pd.concat(parts).to_parquet(scratch)
        summaries = [
            summarize(part, run.bundle.classes, self.settings.resamples).assign(images_of=name)
            for name, part in run.table(LESIONS).groupby("images_of", sort=False)
        ]
        return pd.concat(summaries, ignore_index=True) if summaries else pd.DataFrame()

    @cached_property
    def cases(self) -> dict[str, list[OutlinedCase]]:
        """In a study of masks: each site's best, middle and worst case."""
        by_site = list(_by_site(self.run.predictions, self.split).items())[:_MOST_SITES_SHOWN]
        return {
            site: [
                case
                for model, rows in self._models(best_middle_worst(own))
                for case in outlined(model, rows, self.run.bundle.classes)
            ]
            for site, own in by_site
            if self.run.params.segments and own["dice"].notna().any()
        }

    @cached_property
    def cohort(self) -> Cohort:
        """The run's data, read again for the audit."""
        return same_cohort(self.run)

    @property
    def calibration(self) -> Calibrated | None:
        """The one that the bundle holds."""
        return Calibrated.stored(self.run)

    @property
    def decision_rule(self) -> str:
        if not is_measured(self.run.model_dir):
            return "These figures are of the model as trained, which takes the most probable class."
        return f"The model decides as in predict: {rule_in_words(self.run.bundle)}."

    def estimate(self, rows: pd.DataFrame) -> dict[str, Estimate]:
        """Return each metric of some of `scored`, with its `value` and `interval`."""
        return self._scores.of(rows).estimates

    @cached_property
    def _scores(self) -> RowScores:
        return self.run.scores()

    def _models(self, rows: pd.DataFrame) -> Iterator[tuple[StoredModel, pd.DataFrame]]:
        return ((StoredModel(self.run, client), part) for client, part in by_model(self.run, rows))

    def _by_unit(self, rows: pd.DataFrame) -> pd.DataFrame:
        return self._scores.viewed(rows, self._scores.by_unit.usual)

    @cached_property
    def _subgroups(self) -> dict[str, dict[str, PooledScores]]:
        return self._by_subgroup(self._by_unit, self._scores)

    @cached_property
    def _divided(self) -> dict[str, dict[str, pd.DataFrame]]:
        """The images of each subgroup. A view or a side differs between one patient's."""
        images = self.run.out_of_fold.query("split == @self.split")
        return {
            column.removeprefix("sheet_"): dict(iter(images.groupby(values)))
            for column, values in subgroups(images, self.settings).items()
        }

    def _by_subgroup(
        self, view: Callable[[pd.DataFrame], pd.DataFrame], scores: RowScores
    ) -> dict[str, dict[str, PooledScores]]:
        return {
            column: {
                value: scores.of(rows)
                for value, images in parts.items()
                if (rows := view(images))["group"].nunique() >= FEWEST_GROUPS
            }
            for column, parts in self._divided.items()
        }

    def _score_warnings(self) -> list[str]:
        return [*pooling_warnings(self._scores), *too_few_notes(self._scores)]

    def __repr__(self) -> str:
        return f"Evaluation of {self.run!r}"


def _by_site(scored: pd.DataFrame, split: str) -> dict[str, pd.DataFrame]:
    internal = scored[(scored["split"] == split) & (scored["split"] != "external")]
    external = scored[scored["split"] == "external"].groupby("site")
    return dict(iter(at_own_site(internal).groupby("client"))) | {
        site_label(n, "external"): rows for n, rows in external
    }
