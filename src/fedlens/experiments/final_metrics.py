"""The figures of a finished simulation."""

import pandas as pd

from fedlens.analysis.intervals import estimate, labels_and_probabilities
from fedlens.analysis.metrics import score
from fedlens.analysis.patients import by_unit
from fedlens.data.cohort import Cohort
from fedlens.experiments.rounds import Outcome
from fedlens.params.evaluate import Evaluate


def final_metrics(outcome: Outcome, cohort: Cohort, settings: Evaluate) -> dict[str, float]:
    metrics = outcome.metrics
    scored = by_unit(outcome.predictions, cohort.classes, cohort.positive, settings)
    for split, rows in scored.groupby("split"):
        for name, found in estimate(
            rows, cohort.classes, cohort.positive, settings.resamples
        ).items():
            metrics |= found.named(f"{split}/{name}")
        for client, own in rows.groupby("client"):
            metrics |= {f"site/{client}/{split}/{k}": v for k, v in _score(own, cohort).items()}
    return metrics


def _score(rows: pd.DataFrame, cohort: Cohort) -> dict[str, float]:
    positive = None if cohort.positive is None else cohort.classes.index(cohort.positive)
    return score(*labels_and_probabilities(rows, cohort.classes), positive)
