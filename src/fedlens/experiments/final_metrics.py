"""The figures of a finished simulation."""

import pandas as pd

from fedlens.analysis.intervals import estimate, labels_and_probabilities
from fedlens.analysis.metrics import score
from fedlens.data.cohort import Cohort
from fedlens.experiments.simulation import Outcome


def final_metrics(outcome: Outcome, cohort: Cohort, resamples: int) -> dict[str, float]:
    metrics = outcome.chosen | (outcome.accounts.metrics if outcome.accounts else {})
    for split, rows in outcome.predictions.groupby("split"):
        for name, value in estimate(rows, cohort.classes, cohort.positive, resamples).items():
            key = f"{split}/{name}"
            metrics[key] = value.value
            metrics[f"{key}_low"], metrics[f"{key}_high"] = value.interval
        for client, own in rows.groupby("client"):
            metrics |= {f"site/{client}/{split}/{k}": v for k, v in _score(own, cohort).items()}
    for client, selection in outcome.kept.items():
        metrics["kept_round" if client is None else f"site/{client}/kept_round"] = selection.round
    for key in ("bytes/down", "bytes/up", "seconds"):
        metrics[key] = float(outcome.history[key].sum())
    return metrics


def _score(rows: pd.DataFrame, cohort: Cohort) -> dict[str, float]:
    positive = None if cohort.positive is None else cohort.classes.index(cohort.positive)
    return score(*labels_and_probabilities(rows, cohort.classes), positive)
