"""What a calibration changes, at simulated or real sites."""

import math
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from fedlens.experiments.served import AS_TRAINED, CALIBRATED, WARMED_UP
from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.decisions import ScoreCounts
from fedlens.metrics.held_out import LEFT_OUT, HeldOutScores, PooledScores, View, Views
from fedlens.metrics.intervals import named
from fedlens.params.evaluate import DEFAULT_SENSITIVITY, Aim

MOST_SITES = 40
_TARGETS = (0.8, DEFAULT_SENSITIVITY, 0.9, 0.95)


def summarize_calibration(
    scores: HeldOutScores,
    stages: Mapping[str, Views],
    fitted: Views | None,
    aim: Aim | None,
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
        thresholds=pd.DataFrame(_thresholds(scores, last, list(fitted.own) if fitted else [], aim)),
        positives=_positives(scores, last),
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
            "warmed_up": view.is_warmed,
            "threshold": math.nan if view.threshold is None else view.threshold,
            **{f"ece_before{end}": errors[f"ece{end}"] for end in ("", "_low", "_high")},
            **own.metrics,
            **own.calibration_errors,
        }


def _positives(scores: HeldOutScores, views: Views) -> int:
    """Count the left-out images of the positive class."""
    model = next(iter(views.own.values()), views.usual).model
    return 0 if scores.column is None else int(scores.class_counts(LEFT_OUT, model)[scores.column])


def _thresholds(
    scores: HeldOutScores, views: Views, owners: Sequence[str], aim: Aim | None
) -> Iterator[dict[str, float]]:
    """Give the figures at other sensitivities. Each of the `owners` has a threshold of its own."""
    if not _positives(scores, views):
        return
    common, by_site = scores.score_counts(LEFT_OUT, views), {}
    for site in owners:
        own = scores.among([site])
        by_site[site] = own.score_counts(LEFT_OUT, views) if _positives(own, views) else common

    def at(view: View, counts: ScoreCounts, target: float) -> View:
        wanted = Aim("sensitivity", target, by_group=bool(aim and aim.by_group))
        return view.model_copy(update={"threshold": counts.threshold(wanted)})

    for target in sorted(
        {*_TARGETS, *([aim.value] if aim and aim.metric == "sensitivity" else [])}
    ):
        usual = at(views.usual, common, target)
        moved = {site: at(views.of(site), counts, target) for site, counts in by_site.items()}
        decided = scores.pooled(scores.splits[0], Views(usual=usual, own=moved))
        threshold = math.nan if owners or usual.threshold is None else usual.threshold
        yield {"target": target, "threshold": threshold, **_metrics(decided)}
