"""A site's sums for the limits, and its count of each kind of answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd
from torch import Tensor

from fedlens.data.images.store import image_refs
from fedlens.federation.statistic import Cost, HeldOutSplit, Reads, Reply, Size, Statistic
from fedlens.metrics.validation_counts import class_cells
from fedlens.models import limits
from fedlens.models.adjustment import Adjustment
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.inference import joined
from fedlens.models.measures import unit_vectors
from fedlens.models.network import Outputs
from fedlens.params import Params
from fedlens.privacy.held_out import Bins, HeldOutNoise
from fedlens.privacy.noise import noisy_patient_sum
from fedlens.storage.records import Record
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import Target

ODDS_EDGES = np.append(-limits.NO_LIMIT, np.sinh(np.linspace(-5, 5, 501)))
"""The lower edge of each bin of log odds. They are finest around even odds."""
_MOST_IMAGES = 2000
# The logarithms of brightness, headroom, sharpness and the shorter side.
QUALITY_BINS = (Bins(0, 5.6), Bins(0, 5.6), Bins(-4, 2), Bins(2, 9))
LIKENESS_BINS = Bins(0, 1)


class ServedModel(Record):
    """Which of a site's models is meant."""

    calibrated: bool = True
    shared: DecisionRule | None = None
    """The shared model's calibration, where that model is meant and not the site's own."""

    @property
    def undecided(self) -> "ServedModel":
        """The same model, for a sum that can be asked for before its calibration is known."""
        return self.model_copy(update={"shared": self.shared and DecisionRule()})


@dataclass(frozen=True)
class ServedImages:
    """A site's images of one split, with the model that serves them."""

    rows: pd.DataFrame
    target: Target
    load: Callable[[], Engine]
    """It gives the engine, with that model in it."""
    adjustment: Adjustment
    noise: HeldOutNoise | None
    min_count: int = 0

    @property
    def labels(self) -> np.ndarray:
        return self.target.encode(self.rows)

    @property
    def groups(self) -> np.ndarray:
        return self.rows["group"].to_numpy()

    @cached_property
    def outputs(self) -> Outputs:
        return joined(self.load().outputs(image_refs(self.rows)))

    @cached_property
    def measures(self) -> Tensor:
        return self.load().measures(image_refs(self.rows))

    @property
    def shorter_sides(self) -> np.ndarray:
        boxes = np.array([crop.split() for crop in self.rows["crop"].fillna("0 0 1 1")], float)
        sizes = self.rows[["width", "height"]].to_numpy() * (boxes[:, 2:] - boxes[:, :2])
        return sizes.min(axis=1).clip(1)

    @property
    def quality(self) -> np.ndarray:
        return np.c_[limits.quality(self.measures).numpy(), np.log(self.shorter_sides)]

    @property
    def vectors(self) -> np.ndarray:
        return unit_vectors(self.measures, self.outputs.embedding).numpy()

    @property
    def vectors_by_group(self) -> pd.DataFrame:
        return pd.DataFrame(self.vectors).groupby(self.groups).mean()

    def likeness(self, centre: np.ndarray | None) -> np.ndarray:
        return np.zeros(len(self.rows)) if centre is None else self.vectors @ centre


class ServingSite(Protocol):
    def served(self, which: ServedModel, split: str, with_features: bool) -> ServedImages:
        """Return its images of a split. `with_features`: whether a sum of them is wanted."""


class TrainingReference(Statistic):
    name, size = "usual_training_images", Size.NOISY
    reveals = (
        "The mean and spread of its images' brightness, sharpness and size. If "
        "`policy.feature_sums` allows it, also a sum of their features, colour and texture, with "
        "noise that hides each patient"
    )

    which: ServedModel
    with_features: bool

    def compute(self, site: ServingSite) -> Arrays:
        images = site.served(self.which, "train", self.with_features)
        images = replace(images, rows=images.rows.sort_values("digest").head(_MOST_IMAGES))
        sums = {"quality": _moments(images.quality)}
        if self.with_features:
            sums["vectors"] = noisy_patient_sum(images.vectors_by_group.to_numpy())
        return sums


class ValidationReference(Statistic):
    name, reads, size, cost = "usual_validation_images", Reads.HELD_OUT, Size.NOISY, Cost.HELD_OUT
    reveals = (
        "Noisy histograms of its validation images' brightness, sharpness and size. If "
        "`policy.feature_sums` allows it, also a noisy average of what they look like to the model"
    )
    which: ServedModel
    with_features: bool

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.privacy.dp is not None

    def private(self, site: ServingSite) -> Arrays:
        images = site.served(self.which, "val", self.with_features)
        assert images.noise
        columns = zip(QUALITY_BINS, images.quality.T, strict=True)
        bins = np.column_stack([bins.of(values) for bins, values in columns])
        sums = images.noise.side_by_side("quality", bins, images.groups)
        if self.with_features:
            exact = images.vectors_by_group.sum().to_numpy(float)
            sums["vectors"] = images.noise.added("vectors", exact)
        return sums


class _OfHeldOutImages(Statistic):
    reads, size = Reads.HELD_OUT, Size.FEW

    which: ServedModel
    split: HeldOutSplit


class ConformalScores(_OfHeldOutImages):
    name, cost, high_precision = "usual_scores", Cost.HELD_OUT, True
    reveals = (
        "The mean and spread of its images' likeness to the usual image, and for each class a "
        "coarse histogram of its groups' scores"
    )
    reveals_under_dp = "A noisy histogram of how like the usual image its images are"
    centre: np.ndarray | None = None

    def compute(self, site: ServingSite) -> Arrays:
        images = self._images(site)
        likeness = {"likeness": _moments(images.likeness(self.centre)[:, None])}
        if images.target.kind != "classes":
            return likeness | {"histogram": np.array([[len(set(images.groups))]])}
        rows, labels = images.rows, images.labels
        odds = limits.log_odds(images.outputs.logits).numpy()[np.arange(len(rows)), labels]
        if images.min_count:
            for cell in class_cells(odds, labels, images.groups, images.min_count):
                odds[cell] = odds[cell].min()  # The lowest, so that the level still holds.
        # Each group counts once in each of its classes, however many images it has.
        weights = 1 / rows.groupby(["label", "group"])["label"].transform("size").to_numpy()
        histogram = np.zeros((len(images.target.classes), len(ODDS_EDGES)))
        bins = np.searchsorted(ODDS_EDGES, odds, side="left").clip(1) - 1
        np.add.at(histogram, (labels, bins), weights)
        return likeness | {"histogram": histogram}

    def private(self, site: ServingSite) -> Arrays:
        images = self._images(site)
        assert images.noise
        likeness = LIKENESS_BINS.of(images.likeness(self.centre))[:, None]
        return images.noise.side_by_side("likeness", likeness, images.groups)

    def _images(self, site: ServingSite) -> ServedImages:
        # The mean likeness to a point of the coordinator's choice is a sum of features too.
        return site.served(self.which, self.split, with_features=self.centre is not None)


class AnswerCounts(_OfHeldOutImages):
    """Its `model` holds the limits."""

    name, summed = "count_answers", False
    reveals = (
        "Its confusion matrix for each kind of answer: sure, unsure, unfamiliar and poor quality"
    )

    def compute(self, site: ServingSite) -> Reply:
        images = site.served(self.which, self.split, with_features=False)
        target, logits = images.target, images.outputs.logits.double().numpy()
        labels = decided = np.zeros(len(logits), int)
        if target.is_exclusive:
            answers = images.adjustment.answers(logits, target)
            labels, _, decided, _ = target.cases(
                answers.assign(label=images.rows["label"].tolist())
            )
        seen = (images.measures, images.shorter_sides, images.outputs, decided)
        reasons = limits.AbstentionThresholds(**self.model).reasons(*seen)
        statuses = [limits.STATUSES.index(limits.status_of(reason)) for reason in reasons]
        classes = len(target.classes) if target.is_exclusive else 1
        counts = np.zeros((classes, len(limits.STATUSES), classes), int)
        np.add.at(counts, (labels, np.array(statuses), decided), 1)
        return Reply(report={"counts": json.dumps(counts.tolist())})


FOR_LIMITS = (TrainingReference, ValidationReference, ConformalScores, AnswerCounts)


def _moments(values: np.ndarray) -> np.ndarray:
    """Return each column's count, sum and sum of squares."""
    return np.array([(values.astype(np.float64) ** power).sum(axis=0) for power in range(3)])
