"""What a site says of its held-out scores: sums and metrics, each over enough groups."""

import json
from collections.abc import Sequence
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
from fedlens.metrics.intervals import labels_and_probabilities
from fedlens.metrics.site_sums import Scored
from fedlens.metrics.validation_counts import class_cells, own_scores, reportable, rounded
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.targets.metric import custom_metrics

_CELL = "Cell"


class _OfScores(AfterTraining):
    cost = Cost.OUTSIDE

    split: HeldOutSplit
    views: ScoringSpecs

    @classmethod
    def contributes(cls, site: Any, config: Report) -> list[bool]:
        """Return the classes that it adds to.

        By patient, a site can have too few of a class that it has enough of by image.
        """
        views = ScoringSpecs.model_validate_json(str(config["views/json"]))
        return site.run.target.strata(_rows(site, str(config["split"]), views))

    def _rows(self, site: OwnModels) -> pd.DataFrame:
        return _rows(site, self.split, self.views)

    def _scored(self, site: OwnModels) -> Scored:
        rows = self._rows(site)
        labels, probabilities, predicted, positive = site.run.target.cases(rows)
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
        "Confusion counts, losses, calibration gaps, ranks and the terms of any metric of your "
        "own, summed under secret random weights"
    )

    reference: np.ndarray

    def compute(self, site: OwnModels) -> Arrays:
        run, settings = site.run, site.run.params.evaluate
        secret = run.home.secret("resamples", run.run_id, self.split)
        metrics = custom_metrics(settings.metrics)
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
        derivatives = derivatives_of(self._rows(site), site.run.classes, at)
        return {key: rounded(values, bits=13) for key, values in derivatives.items()}


class NoisyScores(_OfScores):
    name, size, cost, summed = "noisy_scores", Size.NOISY, Cost.HELD_OUT, True
    reveals = "Under DP, a noisy histogram of its groups' scores for each class"

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.privacy.dp is not None

    def private(self, site: OwnModels) -> Arrays:
        noise = site.run.held_out_noise
        assert noise
        return noisy_scores(self._rows(site), site.run.classes, site.run.target.column, noise)


class OwnMetrics(_OfScores):
    name = "own_metrics"
    reveals = (
        "Its own metrics with their intervals, its gain over training alone, its images and "
        "groups, and which of the classes that it scores have fewer than five groups"
    )

    against: ScoringSpecs | None = None

    def compute(self, site: OwnModels) -> Reply:
        scores = _scores(site)
        against = scores.of(_rows(site, self.split, self.against)) if self.against else None
        metrics = scores.of(self._rows(site)).site_metrics(against)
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
        return "lesion" in params.model.features

    def compute(self, site: OwnModels) -> Reply:
        run, rows = site.run, site.held_out
        engine = Engine(run.params, len(run.classes), site.network())
        scored = score_images(engine, rows[rows["split"] == self.split], run.classes)
        least = run.settings.policy.min_count
        summary = summarize(scored, run.classes, run.params.evaluate.resamples, least)
        return Reply(report={"metrics": json.dumps(summary.to_numpy().tolist())})


OF_SCORES = (ScoreHistograms, ResampledScores, ScalingLoss, NoisyScores, OwnMetrics)


def _scores(site: OwnModels) -> RowScores:
    return RowScores({}, site.run.target, site.run.params.evaluate)


def _rows(site: OwnModels, split: str, views: ScoringSpecs) -> pd.DataFrame:
    view, least = views.of(site.name), site.run.settings.policy.min_count
    rows = site.scored(view.model)
    rows = rows[rows["split"].isin(("val", "train") if split == LEFT_OUT else (split,))]
    cells = _cell_numbers(rows, site.run.classes, least)
    rows = reportable(
        _scores(site).viewed(rows.assign(**{_CELL: cells}), view), least, training_too=True
    )
    if rows.empty:
        raise FederationError(f"It has too few groups in '{split}'. Train again.")
    return rows


def _cell_numbers(rows: pd.DataFrame, classes: Sequence[str], least: int) -> np.ndarray:
    """Cut cells before any temperature or pooling, so that every view has the same ones."""
    labels, probabilities = labels_and_probabilities(rows, classes)
    keys, numbers = own_scores(labels, probabilities), np.zeros(len(rows))
    for number, cell in enumerate(class_cells(keys, labels, rows["group"].to_numpy(), least)):
        numbers[cell] = number
    return numbers
