"""What the figure of a held-out set shows: ROC curves and a confusion matrix, a line, or bins."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pydantic import Field

from fedlens.metrics.bounds import Z
from fedlens.metrics.intervals import FOLD, strata_of
from fedlens.storage.records import Record
from fedlens.targets.classes import Classes, labels_and_probabilities
from fedlens.targets.classification import confusion_of, log_odds


class Results(Record):
    curves: dict[str, list[list[float]]] = Field(default_factory=dict)
    """The false and true positive rates of each class that has a curve."""
    confusion: list[list[int]] = Field(default_factory=list)
    cases: int = 0
    """Their number, where there is no confusion matrix."""
    agreement: list[tuple[float, float, float]] = Field(default_factory=list)
    """Of a number, for cases with like predictions: their mean, and the truth's mean and spread."""
    dice_counts: list[int] = Field(default_factory=list)
    """Of masks: the cases in each of some equal bins of the Dice."""
    aucs: dict[str, tuple[float, float, float]] = Field(default_factory=dict)
    """Of each curve, with its interval."""
    groups: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Behind each curve's false and true positive rates."""

    def band(self, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """False positive rates, and the 95% interval of the true one at each.

        Both rates are uncertain, and their errors are independent, so they add in squares.
        """
        (false, true), (others, cases) = self.curves[name], self.groups[name]
        places, angles = np.linspace(0, 1, 101), np.linspace(0, np.pi / 2, 7)[:, None]
        ends = []
        for z in (-Z, Z):
            moved = np.interp(_wilson(places, others, z * np.sin(angles)), false, true)
            ends.append(_wilson(moved, cases, z * np.cos(angles)))
        return places, ends[0].min(axis=0), ends[1].max(axis=0)

    @classmethod
    def of(cls, rows: pd.DataFrame, target: Classes) -> "Results":
        (labels, _, predicted, _), classes = target.cases(rows), target.classes
        curves = {
            name: np.array(rates).tolist()
            for column, name in enumerate(classes)
            if (rates := roc_points(labels == column, comparable_scores(rows, classes, column)))
        }
        confusion = confusion_of(labels, predicted, len(classes))
        return cls(curves=curves, confusion=confusion.tolist())


def _wilson(share: np.ndarray, count: float, z: np.ndarray) -> np.ndarray:
    reach = z * np.sqrt((share * (1 - share)).clip(0) * count + z**2 / 4)
    return (share * count + z**2 / 2 + reach) / (count + z**2)


def comparable_scores(rows: pd.DataFrame, classes: Sequence[str], column: int) -> np.ndarray:
    """Return scores that compare across folds.

    Each fold's model has its own scale, so there a score is its place among that fold's rest.
    """
    labels, probabilities = labels_and_probabilities(rows, classes)
    scores = log_odds(probabilities, column)
    for fold in strata_of(rows, FOLD) or ():
        rest = np.sort(scores[fold][labels[fold] != column])
        places = rest.searchsorted(scores[fold]) + rest.searchsorted(scores[fold], "right")
        scores[fold] = places / (2 * len(rest)) if len(rest) else 0.5
    return scores


def roc_points(is_positive: np.ndarray, scores: np.ndarray) -> list[np.ndarray] | None:
    """Return the false and true positive rates; None with one class only."""
    from sklearn.metrics import roc_curve  # It takes a second to import.

    if is_positive.all() or not is_positive.any():
        return None
    return list(roc_curve(is_positive, scores, drop_intermediate=False)[:2])
