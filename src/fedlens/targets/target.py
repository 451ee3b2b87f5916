"""What the rest of fedlens may know of a label. Today each case has one of several classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import softmax

from fedlens.targets.classification import weighted_metrics
from fedlens.targets.metric import Cases, Metric, terms_of, values_of

if TYPE_CHECKING:
    from torch import Tensor

DECISION = "prediction"
"""The column of predicted classes."""


@dataclass(frozen=True)
class Target:
    classes: tuple[str, ...]
    positive: str | None = None

    @property
    def column(self) -> int | None:
        """The positive class's number, if there is one."""
        return None if self.positive is None else self.classes.index(self.positive)

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """Return each row's class number; -1 for a class that the run lacks."""
        return pd.Index(self.classes).get_indexer(rows["label"])

    def as_outputs(self, labels: np.ndarray) -> np.ndarray:
        """Return what a regression is to give for each label: a one-hot row, or zeros for -1."""
        return (labels[:, None] == np.arange(len(self.classes))).astype(float)

    def strata(self, rows: pd.DataFrame) -> list[bool]:
        """Return, for each class, whether these rows have it."""
        present = set(rows["label"])
        return [name in present for name in self.classes]

    @staticmethod
    def loss(logits: "Tensor", labels: "Tensor", weights: "Tensor | None") -> "Tensor":
        """Return each image's cross-entropy, times the weight of its class."""
        from torch.nn.functional import cross_entropy  # Reading data needs no PyTorch.

        return cross_entropy(logits, labels, weights, reduction="none")

    @staticmethod
    def link(logits: np.ndarray) -> np.ndarray:
        """Turn logits into probabilities."""
        return softmax(logits, axis=1)

    def decide(
        self, probabilities: np.ndarray, threshold: float | np.ndarray, priors: np.ndarray
    ) -> np.ndarray:
        """Predict the positive class from a threshold that is not NaN, and others by `priors`."""
        scores, column = probabilities / priors, self.column
        if column is not None:
            by_threshold = np.where(probabilities[:, column] >= threshold, np.inf, -1)
            scores[:, column] = np.where(np.isnan(threshold), scores[:, column], by_threshold)
        return scores.argmax(axis=1)

    def with_probabilities(self, rows: pd.DataFrame, probabilities: np.ndarray) -> pd.DataFrame:
        """Return the rows with a column `p_<class>` for each class."""
        return rows.assign(**probability_columns(probabilities, self.classes))

    def with_logits(self, rows: pd.DataFrame, logits: np.ndarray) -> pd.DataFrame:
        return self.with_probabilities(rows, self.link(logits))

    def cases(self, rows: pd.DataFrame) -> Cases:
        """Read scored rows. Without a column of decisions, the most probable class is predicted."""
        probabilities = rows[[f"p_{name}" for name in self.classes]].to_numpy()
        if DECISION in rows:
            predicted = pd.Index(self.classes).get_indexer(rows[DECISION])
        else:
            predicted = probabilities.argmax(axis=1)
        return Cases(self.encode(rows), probabilities, predicted, self.column)

    def metrics(
        self,
        cases: Cases,
        weights: np.ndarray,
        folds: Sequence[np.ndarray] | None,
        custom: Sequence[Metric] = (),
    ) -> dict[str, np.ndarray]:
        """Return every metric and the `custom` ones, once for each row of the cases' weights."""
        labels, probabilities, predicted, positive = cases
        sums = {key: weights @ terms for key, terms in terms_of(custom, cases).items()}
        usual = weighted_metrics(labels, probabilities, weights, positive, predicted, folds)
        return usual | values_of(custom, sums)


def probability_columns(probabilities: np.ndarray, classes: Sequence[str]) -> dict[str, np.ndarray]:
    return {f"p_{name}": p for name, p in zip(classes, probabilities.T, strict=True)}
