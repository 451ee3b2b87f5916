"""What a site says of its held-out scores: sums and metrics, each over enough groups."""

import json
from typing import Any

import numpy as np
import pandas as pd

from fedlens.data.names import word
from fedlens.data.traits import traits
from fedlens.deploy.site.own_fits import CalibrateOwn
from fedlens.deploy.site.own_models import AfterTraining, BatchNormMoments, OwnModels
from fedlens.deploy.site.survey import described_columns
from fedlens.evaluation.lesions import score_images, summarize
from fedlens.experiments.private_scores import noisy_scores
from fedlens.federation.statistic import Cost, HeldOutSplit, Reply, Size
from fedlens.metrics.from_rows import RowScores, derivatives_of
from fedlens.metrics.held_out import LEFT_OUT, ScoringSpecs
from fedlens.metrics.numbers import line_sums
from fedlens.metrics.site_sums import LOSSES, SIZE, Scored, resampled_terms
from fedlens.metrics.validation_counts import class_cells, own_scores, rounded
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.targets.kinds import reportable
from fedlens.targets.questions import YES_OR_NO
from fedlens.targets.target import Target

_CELL = "Cell"


class _OfScores(AfterTraining):
    cost = Cost.OUTSIDE

    split: HeldOutSplit
    views: ScoringSpecs
    question: str | None = None
    """If given, it is of this one finding or cut, as of two classes."""

    subgroup: tuple[str, str] | None = None
    """If given, it is of the patients with this value of this trait."""

    def _target(self, site: OwnModels) -> Target:
        return site.run.target if self.question is None else YES_OR_NO

    def _scores(self, site: OwnModels) -> RowScores:
        target, settings = site.run.target, site.run.params.evaluate
        if self.question is not None:
            settings = target.settings_of_a_question(settings)
        return RowScores({}, self._target(site), settings)

    def _rows(self, site: OwnModels, views: ScoringSpecs | None = None) -> pd.DataFrame:
        """Return the rows that may be reported on, which may be none."""
        view, least = (views or self.views).of(site.name), site.run.settings.policy.min_count
        rows, target = site.scored(view.model), self._target(site)
        left_out = ("val",) if site.is_private else ("val", "train")
        rows = rows[rows["split"].isin(left_out if self.split == LEFT_OUT else (self.split,))]
        if self.subgroup:
            rows = _in_subgroup(site, rows, *self.subgroup)
        if self.question is not None:
            rows = site.run.target.yes_or_no(rows, self.question)
        if target.is_exclusive:
            rows = rows.assign(**{_CELL: _cell_numbers(rows, target, least)})
        return reportable(self._scores(site).viewed(rows, view), target.kind, least, True)


class ScoreSums(_OfScores):
    name, summed = "count_scores", True
    reveals = (
        "For each class: its patients, its right and wrong answers, and a coarse histogram of "
        "their scores. Totals of the errors, and how they vary between patients. The same for "
        "subgroups of what `policy.describes` lists"
    )

    def compute(self, site: OwnModels) -> Arrays:
        run, rows, target = site.run, self._rows(site), self._target(site)
        settings, groups = self._scores(site).settings, pd.factorize(rows["group"], sort=True)[0]
        sums = {SIZE: np.array([len(rows), rows["group"].nunique()])}
        if target.questions and not target.is_exclusive:  # Each finding is asked about by itself.
            return sums
        # Under the same weights, the sums of two findings or subgroups would show who is in both.
        about = filter(None, [self.split, self.question, *(self.subgroup or ())])
        cases, secret = target.cases(rows), run.home.secret("resamples", run.run_id, *about)
        metrics = target.term_metrics(settings)
        sums |= resampled_terms(cases, groups, settings.resamples, secret, metrics)
        if not target.is_exclusive:
            return sums
        is_coarse, least = site.is_private or bool(self.subgroup), run.settings.policy.min_count
        labels, probabilities, predicted, positive = cases
        scored = Scored(
            labels,
            probabilities,
            predicted,
            groups,
            positive,
            least,
            rows[_CELL].to_numpy(),
            is_coarse,
        )
        if BatchNormMoments.is_needed(run.params):
            sums[LOSSES] = scored.resampled_losses(settings.resamples, secret)
        return sums | scored.sums()


class ScalingLoss(_OfScores):
    name, cost, summed, high_precision = "try_scaling", Cost.REFUSED, True, True
    reveals = (
        "The loss of its left-out scores under one temperature and an offset for each class, with "
        "its first and second derivatives, all rounded"
    )

    at: dict[str, Any]

    def compute(self, site: OwnModels) -> Arrays:
        at = {key: np.array(values) for key, values in self.at.items()}
        derivatives = derivatives_of(self._rows(site), self._target(site), at)
        return {key: rounded(values, bits=13) for key, values in derivatives.items()}


class LineSums(_OfScores):
    name, cost, summed, high_precision = "line_sums", Cost.REFUSED, True, True
    reveals = (
        "Of its left-out numbers or grades: sums of the true and the predicted values, of their "
        "squares and of their products, all rounded"
    )

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.data.target.kind in ("ordinal", "number")

    def compute(self, site: OwnModels) -> Arrays:
        return {"sums": rounded(line_sums(*site.run.target.on_a_line(self._rows(site))), bits=16)}


class NoisyScores(_OfScores):
    name, size, cost, summed = "noisy_scores", Size.NOISY, Cost.HELD_OUT, True
    reveals = (
        "To calibrate the shared model: a noisy histogram of its patients' scores for each class, "
        "or of their true and predicted numbers or grades"
    )

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.privacy.dp is not None or CalibrateOwn.is_needed(params)

    def compute(self, site: OwnModels) -> Arrays:
        return noisy_scores(self._rows(site), self._target(site), site.run.held_out_noise)

    def private(self, site: OwnModels) -> Arrays:
        return self.compute(site)


class OwnMetrics(_OfScores):
    name = "own_metrics"
    reveals = (
        "A model's accuracy at this site, as some twenty metrics with their intervals, and the "
        "gain over training alone. Its numbers of images and patients, and which classes are rare"
    )
    against: ScoringSpecs | None = None

    def compute(self, site: OwnModels) -> Reply:
        if (rows := self._rows(site)).empty:
            return Reply()
        against = self._rows(site, self.against) if self.against else None
        return _figures(site, self._scores(site).site_metrics(rows, against)._asdict())


class OwnLesionMetrics(AfterTraining):
    name, cost = "own_lesion_metrics", Cost.OUTSIDE
    reveals = (
        "How well the model's outlines match its masks, and its AUC with the lesions hidden, with "
        "their intervals"
    )
    split: HeldOutSplit

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return "lesion" in params.model.features and not params.segments

    def compute(self, site: OwnModels) -> Reply:
        run, rows = site.run, site.held_out
        engine = Engine(run.params, len(run.classes), site.network())
        if (rows := rows[rows["split"] == self.split]).empty:
            return _figures(site, [])
        scored = score_images(engine, rows, run.classes)
        least = run.settings.policy.min_count
        summary = summarize(scored, run.classes, run.params.evaluate.resamples, least)
        return _figures(site, summary.to_numpy().tolist())


OF_SCORES = (ScoreSums, ScalingLoss, LineSums, NoisyScores, OwnMetrics)


def _figures(site: OwnModels, figures: object) -> Reply:
    """Send figures: under DP to three decimals, or three digits of a larger one."""

    def coarse(text: str) -> float:
        return round(value, 3) if abs(value := float(text)) < 1 else float(f"{value:.3g}")

    text = json.dumps(figures)
    if site.is_private:
        text = json.dumps(json.loads(text, parse_float=coarse))
    return Reply(report={"metrics": text})


def _in_subgroup(site: OwnModels, rows: pd.DataFrame, trait: str, value: str) -> pd.DataFrame:
    """Return a subgroup's rows, unless the others' figures and the whole would leave a few."""
    run, least = site.run, site.run.settings.policy.min_count
    if word(trait) not in map(word, described_columns(run.params, run.settings.policy)):
        return rows[:0]
    if (values := traits(rows, [trait]).get(word(trait))) is None:
        return rows[:0]
    chosen = pd.Series(False, rows.index)
    for _, part in rows.groupby("label" if run.target.is_exclusive else "split"):
        sizes = part["group"].groupby(values[part.index]).nunique().sort_values(kind="stable")
        shown = sizes.index[sizes >= least]
        if 0 < part.loc[~values[part.index].isin(shown), "group"].nunique() < least:
            shown = shown[1:]
        chosen[part.index] = (values[part.index] == value) & (value in shown)
    return rows[chosen]


def _cell_numbers(rows: pd.DataFrame, target: Target, least: int) -> np.ndarray:
    """Cut cells before any temperature or pooling, so that every view has the same ones."""
    labels, probabilities, _, _ = target.cases(rows)
    keys, numbers = own_scores(labels, probabilities), np.zeros(len(rows))
    for number, cell in enumerate(class_cells(keys, labels, rows["group"].to_numpy(), least)):
        numbers[cell] = number
    return numbers
