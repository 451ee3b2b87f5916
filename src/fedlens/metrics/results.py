"""What the figure of a held-out set shows: ROC curves and a confusion matrix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedlens.metrics.classification import log_odds
from fedlens.metrics.intervals import labels_and_probabilities, predicted_classes
from fedlens.metrics.validation_counts import confusion_of
from fedlens.storage.records import Record


class Results(Record):
    curves: dict[str, list[list[float]]]
    """The false and true positive rates of each class that has a curve."""
    confusion: list[list[int]]

    @classmethod
    def of(cls, rows: pd.DataFrame, classes: Sequence[str]) -> "Results":
        labels, probabilities = labels_and_probabilities(rows, classes)
        curves = {
            name: np.array(rates).tolist()
            for column, name in enumerate(classes)
            if (rates := roc_points(labels == column, log_odds(probabilities, column)))
        }
        confusion = confusion_of(labels, predicted_classes(rows, classes), len(classes))
        return cls(curves=curves, confusion=confusion.tolist())


def roc_points(is_positive: np.ndarray, scores: np.ndarray) -> list[np.ndarray] | None:
    """False and true positive rates; None with one class only."""
    _, rank = np.unique(-scores, return_inverse=True)
    counts = [np.bincount(rank, is_positive == hit).cumsum() for hit in (False, True)]
    return [np.append(0, c / c[-1]) for c in counts] if all(c[-1] for c in counts) else None
