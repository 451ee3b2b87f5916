"""What a calibration changes, at simulated or real sites."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd

from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.held_out import HeldOutScores, PooledScores, Views
from fedlens.metrics.intervals import named

AS_TRAINED, WARMED_UP, CALIBRATED = STAGES = ("as trained", "with warm-up", "calibrated")
MOST_SITES = 40
_TARGETS = (0.8, 0.9, 0.95)


def summarize_calibration(
    scores: HeldOutScores,
    stages: Mapping[str, Views],
    fitted: Views | None,
    sensitivity: float | None,
) -> CalibrationSummary:
    """`fitted` has each site's temperature and threshold, unless the model is not calibrated."""
    split, last = scores.splits[0], [*stages.values()][-1]
    pooled = {stage: scores.pooled(split, views) for stage, views in stages.items()}
    metrics = {stage: _metrics(own) for stage, own in pooled.items()}
    gains = []
    if WARMED_UP in pooled:
        gain = pooled[WARMED_UP].estimates["auc"] - pooled[AS_TRAINED].estimates["auc"]
        gains.append(gain.named("auc"))
    return CalibrationSummary(
        split=split,
        metrics=pd.DataFrame.from_dict(metrics, orient="index"),
        reliability={stage: own.reliability for stage, own in pooled.items()},
        sites=pd.DataFrame(_sites(scores, stages, fitted) if fitted else ()),
        thresholds=pd.DataFrame(_thresholds(scores, last, sensitivity)),
        positives=scores.positives("val"),
        shares=scores.pooled(split, last).positive_shares,
        warm_up_gain=pd.DataFrame(gains),
    )


def _metrics(pooled: PooledScores) -> dict[str, float]:
    return named(pooled.estimates | pooled.calibration_errors)


def _sites(
    scores: HeldOutScores, stages: Mapping[str, Views], fitted: Views
) -> Iterator[dict[str, object]]:
    split = scores.splits[0]
    shown = scores.among(scores.holding(split)[:MOST_SITES])
    before, after = (shown.own(split, stages[stage]) for stage in (AS_TRAINED, CALIBRATED))
    for site, own in after.items():
        view, errors = fitted.of(site), before[site].calibration_errors
        yield {
            "site": site,
            "temperature": view.temperature,
            "warmed_up": view.model != "trained",
            "threshold": math.nan if view.threshold is None else view.threshold,
            **{f"ece_before{end}": errors[f"ece{end}"] for end in ("", "_low", "_high")},
            **own.metrics,
            **own.calibration_errors,
        }


def _thresholds(
    scores: HeldOutScores, views: Views, sensitivity: float | None
) -> Iterator[dict[str, float]]:
    if not scores.positives("val"):
        return
    for target in sorted({*_TARGETS, sensitivity or _TARGETS[0]}):
        threshold = scores.threshold("val", views.changed(threshold=None), target)
        decided = scores.pooled(scores.splits[0], views.changed(threshold=threshold))
        yield {"target": target, "threshold": threshold, **_metrics(decided)}
