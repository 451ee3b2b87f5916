"""What a site says of its held-out scores: sums and metrics, each over enough groups."""

import json
from typing import Any

import numpy as np
import pandas as pd

from fedlens.deploy.site.own_models import AfterTraining, OwnModels
from fedlens.errors import FederationError
from fedlens.evaluation.lesions import score_images, summarize
from fedlens.experiments.private_scores import noisy_scores
from fedlens.federation.statistic import Cost, HeldOutSplit, Reply, Report, Size
from fedlens.metrics.from_rows import RowScores, derivatives_of
from fedlens.metrics.held_out import LEFT_OUT, ScoringSpecs
from fedlens.metrics.numbers import line_sums
from fedlens.metrics.site_sums import Scored, resampled_terms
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

    @classmethod
    def contributes(cls, site: Any, config: Report) -> list[bool]:
        """Return the classes that it adds to.

        By patient, a site can have too few of a class that it has enough of by image.
        """
        request = _OfScores.received({}, config)
        return request._target(site).parts(request._rows(site))

    def _target(self, site: OwnModels) -> Target:
        return site.run.target if self.question is None else YES_OR_NO

    def _scores(self, site: OwnModels) -> RowScores:
        target, settings = site.run.target, site.run.params.evaluate
        if self.question is not None:
            settings = target.settings_of_a_question(settings)
        return RowScores({}, self._target(site), settings)

    def _rows(self, site: OwnModels, views: ScoringSpecs | None = None) -> pd.DataFrame:
        view, least = (views or self.views).of(site.name), site.run.settings.policy.min_count
        rows, target = site.scored(view.model), self._target(site)
        rows = rows[
            rows["split"].isin(("val", "train") if self.split == LEFT_OUT else (self.split,))
        ]
        if self.question is not None:
            rows = site.run.target.yes_or_no(rows, self.question)
        if target.is_exclusive:
            rows = rows.assign(**{_CELL: _cell_numbers(rows, target, least)})
        rows = reportable(self._scores(site).viewed(rows, view), target.kind, least, True)
        if rows.empty and self.question is None:  # A site may never have looked for a finding.
            raise FederationError(f"It has too few groups in '{self.split}'. Train again.")
        return rows

    def _scored(self, site: OwnModels) -> Scored:
        rows = self._rows(site)
        labels, probabilities, predicted, positive = self._target(site).cases(rows)
        return Scored(
            labels,
            probabilities,
            predicted,
            groups=pd.factorize(rows["group"], sort=True)[0],
            positive=positive,
            least=None if self.in_secure_sum else site.run.settings.policy.min_count,
            order=rows[_CELL].to_numpy(),
        )


class ScoreHistograms(_OfScores):
    name, summed = "count_scores", True
    reveals = (
        "Histograms of scores, a confusion matrix, reliability bins and each class's groups. For "
        "calibration, the left-out scores of its training images count too, where it has any"
    )

    def compute(self, site: OwnModels) -> Reply:
        return Reply(self._scored(site).counts(), {"unbinned": int(self.in_secure_sum)})


class ResampledScores(_OfScores):
    name, summed = "resample_scores", True
    reveals = (
        "Confusion counts, losses, calibration gaps, ranks, a number's values and errors, a "
        "mask's overlap, distance and missed or false outlines, and the terms of any metric of "
        "your own, summed under secret random weights"
    )

    reference: np.ndarray | None = None
    """The pooled histogram. A number has none, and only terms."""

    def compute(self, site: OwnModels) -> Arrays:
        run, settings = site.run, site.run.params.evaluate
        # Under the same weights, two findings' sums would show who has both.
        secret = run.home.secret(
            "resamples", run.run_id, self.split, *filter(None, [self.question])
        )
        metrics = (target := self._target(site)).term_metrics(self._scores(site).settings)
        if self.reference is None:
            groups = pd.factorize((rows := self._rows(site))["group"], sort=True)[0]
            return resampled_terms(target.cases(rows), groups, settings.resamples, secret, metrics)
        return self._scored(site).resampled(self.reference, settings.resamples, secret, metrics)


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
        "Under DP, a noisy histogram of its groups' scores for each class; or of their true and "
        "predicted numbers or grades"
    )

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.privacy.dp is not None

    def private(self, site: OwnModels) -> Arrays:
        noise = site.run.held_out_noise
        assert noise
        return noisy_scores(self._rows(site), self._target(site), noise)


class OwnMetrics(_OfScores):
    name = "own_metrics"
    reveals = (
        "Its own metrics with their intervals, its gain over training alone, its images and "
        "groups, and which of the classes that it scores have fewer than five groups"
    )

    against: ScoringSpecs | None = None

    def compute(self, site: OwnModels) -> Reply:
        against = self._rows(site, self.against) if self.against else None
        metrics = self._scores(site).site_metrics(self._rows(site), against)
        return Reply(report={"metrics": json.dumps(metrics._asdict())})


class OwnLesionMetrics(AfterTraining):
    name, cost = "own_lesion_metrics", Cost.OUTSIDE
    reveals = (
        "Its pointing, Dice, IoU and false outlines, and its AUC with the lesions hidden, with "
        "their intervals"
    )

    split: HeldOutSplit

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return "lesion" in params.model.features and not params.segments

    def compute(self, site: OwnModels) -> Reply:
        run, rows = site.run, site.held_out
        engine = Engine(run.params, len(run.classes), site.network())
        scored = score_images(engine, rows[rows["split"] == self.split], run.classes)
        least = run.settings.policy.min_count
        summary = summarize(scored, run.classes, run.params.evaluate.resamples, least)
        return Reply(report={"metrics": json.dumps(summary.to_numpy().tolist())})


OF_SCORES = (ScoreHistograms, ResampledScores, ScalingLoss, LineSums, NoisyScores, OwnMetrics)


def _cell_numbers(rows: pd.DataFrame, target: Target, least: int) -> np.ndarray:
    """Cut cells before any temperature or pooling, so that every view has the same ones."""
    labels, probabilities, _, _ = target.cases(rows)
    keys, numbers = own_scores(labels, probabilities), np.zeros(len(rows))
    for number, cell in enumerate(class_cells(keys, labels, rows["group"].to_numpy(), least)):
        numbers[cell] = number
    return numbers
