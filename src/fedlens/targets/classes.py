"""Each case has one of several classes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedlens.errors import listed
from fedlens.params.target import Kind
from fedlens.targets.metric import Cases
from fedlens.targets.rule import DecisionRule
from fedlens.targets.target import DECISION, Target

if TYPE_CHECKING:
    from torch import Tensor

THRESHOLD = "Threshold"
RANKING_METRICS = ("auc", "average_precision", "sensitivity_at_specificity")
_BY_CLASS = ("balanced_accuracy", "f1_macro", "precision_macro", "recall_macro")
_OF_THE_POSITIVE = ("sensitivity", "specificity", "f1", "ppv", "npv")
_OVERALL = ("accuracy", "f1_weighted", "kappa", "loss")


@dataclass(frozen=True)
class Classes(Target):
    kind: ClassVar[Kind] = "classes"
    noun = "class"

    @property
    def description(self) -> str:
        positive = f" (positive: {self.positive})" if self.positive else ""
        return f"classes {listed(self.classes, 20)}{positive}"

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """Return each row's class number; -1 for a class that the run lacks."""
        return pd.Index(self.classes).get_indexer(rows["label"])

    def is_known(self, labels: np.ndarray) -> np.ndarray:
        return labels >= 0

    def as_outputs(self, labels: np.ndarray) -> np.ndarray:
        """Return a one-hot row for each label, or zeros for -1."""
        return (labels[:, None] == np.arange(len(self.classes))).astype(float)

    def loss(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy  # Reading data needs no PyTorch.

        return cross_entropy(logits, labels, reduction="none")

    @property
    def answer_columns(self) -> list[str]:
        return [DECISION, *self._score_columns]

    def scored(self, labels: np.ndarray, logits: np.ndarray) -> Cases:
        probabilities = softmax(logits, axis=1)
        return Cases(labels, probabilities, self._undecided(probabilities), self.column)

    def with_scores(self, rows: pd.DataFrame, logits: np.ndarray) -> pd.DataFrame:
        return rows.assign(**probability_columns(softmax(logits, axis=1), self.classes))

    def probabilities(self, rows: pd.DataFrame) -> np.ndarray:
        return rows[self._score_columns].to_numpy()

    def calibrated(self, rows: pd.DataFrame, rule: DecisionRule) -> pd.DataFrame:
        if rule.rescales:
            logits = np.log(self.probabilities(rows).clip(1e-300))
            probabilities = softmax(rule.logits(logits), axis=1)
            rows = rows.assign(**probability_columns(probabilities, self.classes))
        columns = dict(zip(self._prior_columns, rule.priors, strict=False))
        return rows.assign(
            **columns, **{} if rule.threshold is None else {THRESHOLD: rule.threshold}
        )

    def decided(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Predict the positive class from any threshold, and the others by their priors."""
        rule = rows.reindex(columns=[THRESHOLD, *self._prior_columns]).to_numpy(float)
        probabilities, threshold = self.probabilities(rows), rule[:, 0]
        scores = probabilities / np.nan_to_num(rule[:, 1:], nan=1)
        if (column := self.column) is not None:
            by_threshold = np.where(probabilities[:, column] >= threshold, np.inf, -1)
            scores[:, column] = np.where(np.isnan(threshold), scores[:, column], by_threshold)
        return rows.assign(**{DECISION: np.array(self.classes)[scores.argmax(axis=1)]})

    def cases(self, rows: pd.DataFrame) -> Cases:
        probabilities = self.probabilities(rows)
        if DECISION in rows:
            predicted = pd.Index(self.classes).get_indexer(rows[DECISION])
        else:
            predicted = self._undecided(probabilities)
        return Cases(self.encode(rows), probabilities, predicted, self.column)

    def groups_by_class(self, rows: pd.DataFrame) -> pd.Series:
        return rows.groupby("label")["group"].nunique()

    def judged_on(self, rows: pd.DataFrame, classes: Collection[str]) -> pd.DataFrame:
        return rows[rows["label"].isin(classes)]

    @property
    def metric_keys(self) -> tuple[str, ...]:
        of_positive = _OF_THE_POSITIVE if self.positive else ()
        return (*RANKING_METRICS, *of_positive, *_BY_CLASS, *_OVERALL)

    @property
    def headline_metrics(self) -> tuple[str, ...]:
        if self.positive:
            return ("auc", "accuracy", "f1", "sensitivity", "specificity")
        return ("auc", "accuracy", "f1_macro", "precision_macro", "balanced_accuracy")

    @property
    def round_metrics(self) -> tuple[str, ...]:
        return ("auc", "accuracy", "f1_macro", "f1_weighted", "loss")

    def averages_classes(self, metric: str) -> bool:
        return metric in (*RANKING_METRICS, *_BY_CLASS)

    def parts(self, rows: pd.DataFrame) -> list[bool]:
        present = set(rows["label"])
        return [name in present for name in self.classes]

    @classmethod
    def reportable(cls, rows: pd.DataFrame, least: int) -> pd.DataFrame:
        return rows[rows.groupby(["split", "label"])["group"].transform("nunique") >= least]

    def knows(self, rows: pd.DataFrame) -> pd.Series:
        return rows["label"].isin(self.classes)

    def _undecided(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the decisions of a model that has no rule."""
        return probabilities.argmax(axis=1)

    @property
    def _score_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.classes]

    @property
    def _prior_columns(self) -> list[str]:
        return [f"Prior_{name}" for name in self.classes]


def labels_and_probabilities(
    rows: pd.DataFrame, classes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    target = Classes(tuple(classes))
    return target.encode(rows), target.probabilities(rows)


def probability_columns(probabilities: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
    return {f"p_{name}": p for name, p in zip(classes, probabilities.T, strict=True)}
