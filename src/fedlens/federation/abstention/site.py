"""A site's sums for the limits, and its count of each kind of answer."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedlens.data.images.store import image_refs
from fedlens.errors import FederationError
from fedlens.federation.records import IN_SECURE_SUM
from fedlens.metrics.validation_counts import class_cells
from fedlens.models import limits
from fedlens.models.adjustment import Adjustment
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.inference import Outputs, joined
from fedlens.models.likeness import unit_vectors
from fedlens.privacy.patient_sums import noisy_patient_sum
from fedlens.strategies.protocol import Handlers, Reply, Report

ODDS_EDGES = np.append(-limits.NO_LIMIT, np.sinh(np.linspace(-5, 5, 501)))
"""The lower edge of each bin of log odds. They are finest around even odds."""
_MOST_IMAGES = 2000


@dataclass(frozen=True)
class AbstentionSite:
    rows: pd.DataFrame
    classes: Sequence[str]
    positive: int | None
    load: Callable[[], Engine]
    """It gives the engine, with the model that serves these images in it."""
    adjustment: Adjustment
    min_count: int | None = None

    def handlers(self) -> Handlers:
        return {
            # The task, and not what is sent with it, says which images it reads.
            "usual_training_images": lambda _, config: self._usual(config | {"split": "train"}),
            "usual_validation_images": lambda _, config: self._usual(config | {"split": "val"}),
            "usual_scores": self.usual_scores,
            "count_answers": self.count_answers,
        }

    def _usual(self, config: Report) -> Reply:
        rows = self._split(config).sort_values("digest").head(_MOST_IMAGES)
        sums = {"quality": _moments(self._quality(rows))}
        if config["features"]:
            by_group = pd.DataFrame(self._vectors(rows)).groupby(rows["group"].to_numpy()).mean()
            sums["vectors"] = noisy_patient_sum(by_group.to_numpy())
        return Reply(sums)

    def usual_scores(self, arrays: Arrays, config: Report) -> Reply:
        rows = self._held_out(config)
        likeness = self._likeness(rows, arrays)
        labels, groups = self._labels(rows), rows["group"].to_numpy()
        odds = limits.log_odds(self._outputs(rows).logits).numpy()[np.arange(len(rows)), labels]
        if self.min_count and not config.get(IN_SECURE_SUM):
            for cell in class_cells(odds, labels, groups, self.min_count):
                odds[cell] = odds[cell].min()  # The lowest, so that the level still holds.
        # Each group counts once in each of its classes, however many images it has.
        weights = 1 / rows.groupby(["label", "group"])["label"].transform("size").to_numpy()
        histogram = np.zeros((len(self.classes), len(ODDS_EDGES)))
        bins = np.searchsorted(ODDS_EDGES, odds, side="left").clip(1) - 1
        np.add.at(histogram, (labels, bins), weights)
        return Reply({"likeness": _moments(likeness[:, None]), "histogram": histogram})

    def count_answers(self, arrays: Arrays, config: Report) -> Reply:
        """By true class, status and predicted class."""
        outputs = self._outputs(rows := self._held_out(config))
        probabilities = self.adjustment.probabilities(outputs.logits.double().numpy())
        decided = self.adjustment.decide(probabilities, self.positive)
        seen = (self.load().measures(image_refs(rows)), _shorter_sides(rows), outputs, decided)
        reasons = limits.Limits(**arrays).reasons(*seen)
        statuses = [limits.STATUSES.index(limits.status_of(reason)) for reason in reasons]
        counts = np.zeros((len(self.classes), len(limits.STATUSES), len(self.classes)), int)
        np.add.at(counts, (self._labels(rows), np.array(statuses), decided), 1)
        return Reply(report={"counts": json.dumps(counts.tolist())})

    def _quality(self, rows: pd.DataFrame) -> np.ndarray:
        measures = self.load().measures(image_refs(rows))
        return np.c_[limits.quality(measures).numpy(), np.log(_shorter_sides(rows))]

    def _vectors(self, rows: pd.DataFrame) -> np.ndarray:
        measures = self.load().measures(image_refs(rows))
        return unit_vectors(measures, self._outputs(rows).embedding).numpy()

    def _likeness(self, rows: pd.DataFrame, reference: Arrays) -> np.ndarray:
        return self._vectors(rows) @ reference["centre"] if reference else np.zeros(len(rows))

    def _outputs(self, rows: pd.DataFrame) -> Outputs:
        return joined(self.load().outputs(image_refs(rows)))

    def _held_out(self, config: Report) -> pd.DataFrame:
        if config["split"] == "train":
            raise FederationError("That task is for held-out images. Name such a split.")
        return self._split(config)

    def _split(self, config: Report) -> pd.DataFrame:
        rows = self.rows[self.rows["split"] == config["split"]]
        if (rows := rows[rows["label"].isin(self.classes)]).empty:
            raise FederationError(f"It reports on no split '{config['split']}'. Train again.")
        return rows

    def _labels(self, rows: pd.DataFrame) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(rows["label"])


def _shorter_sides(rows: pd.DataFrame) -> np.ndarray:
    boxes = np.array([crop.split() for crop in rows["crop"].fillna("0 0 1 1")], float)
    sizes = rows[["width", "height"]].to_numpy() * (boxes[:, 2:] - boxes[:, :2])
    return sizes.min(axis=1).clip(1)


def _moments(values: np.ndarray) -> np.ndarray:
    """For each column: its count, sum and sum of squares."""
    return np.array([(values.astype(np.float64) ** power).sum(axis=0) for power in range(3)])
