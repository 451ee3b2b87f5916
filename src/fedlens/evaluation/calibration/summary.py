"""The figures that show what a calibration does, from predictions or from real sites' sums."""

from collections.abc import Mapping

import pandas as pd

from fedlens.metrics.intervals import Estimate, named
from fedlens.storage.records import Frame, Record

AS_TRAINED, WARMED_UP, CALIBRATED = STAGES = ("as trained", "with warm-up", "calibrated")
MOST_SITES = 40
_TARGETS = (0.8, 0.9, 0.95)


class CalibrationSummary(Record):
    split: str
    metrics: Frame
    """One row for each stage."""
    reliability: dict[str, Frame]
    sites: Frame
    """Each one's `temperature`, `warmed_up`, `threshold`, `ece_before` and calibrated metrics."""
    thresholds: Frame
    """Each `target` sensitivity, with its `threshold` and metrics."""
    positives: int
    """The validation images that those are chosen on."""
    shares: tuple[float, float] | None
    """The positive class's mean probability, and its true share."""
    warm_up_gain: Frame
    """In AUC; empty if no warm-up was tried."""


def targets(sensitivity: float | None) -> list[float]:
    return sorted({*_TARGETS, sensitivity or _TARGETS[0]})


def by_stage(stages: Mapping[str, Mapping[str, Estimate]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict({s: named(found) for s, found in stages.items()}, orient="index")


def warm_up_gain(stages: Mapping[str, Mapping[str, Estimate]]) -> pd.DataFrame:
    if WARMED_UP not in stages:
        return pd.DataFrame()
    return pd.DataFrame([(stages[WARMED_UP]["auc"] - stages[AS_TRAINED]["auc"]).named("auc")])
