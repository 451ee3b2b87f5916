"""A run's calibration: what it changes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from fedlens.display.result import Result
from fedlens.evaluation.choice import held_out_split
from fedlens.experiments.calibration import as_views
from fedlens.experiments.run import Run, joined_folds
from fedlens.experiments.served import AS_TRAINED, CALIBRATED, STAGES, WARMED_UP, stages_file
from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.decisions import ScoreCounts
from fedlens.metrics.held_out import (
    LEFT_OUT,
    HeldOutScores,
    Model,
    ScoringSpec,
    ScoringSpecs,
)
from fedlens.metrics.intervals import Estimate, named
from fedlens.metrics.scores import PooledScores
from fedlens.models.adjustment import Adjustment, Adjustments, read_calibration
from fedlens.params import load_params
from fedlens.params.evaluate import DEFAULT_SENSITIVITY, Aim, Calibration
from fedlens.targets.classes import THRESHOLD
from fedlens.targets.target import DECISION

MOST_SITES = 40
_TARGETS = (0.8, DEFAULT_SENSITIVITY, 0.9, 0.95)


def summarize_calibration(
    scores: HeldOutScores,
    stages: Mapping[str, ScoringSpecs],
    fitted: ScoringSpecs | None,
    aim: Aim | None,
    with_thresholds: bool = True,
) -> CalibrationSummary:
    """Summarize what a calibration changes.

    `fitted` has each site's temperature and threshold, unless the model is not calibrated.
    """
    split, last = scores.splits[0], [*stages.values()][-1]
    pooled = {stage: scores.pooled(split, views) for stage, views in stages.items()}
    metrics = {stage: _metrics(scored) for stage, scored in pooled.items()}
    gains = []
    if WARMED_UP in pooled:
        gain = pooled[WARMED_UP].estimates["auc"] - pooled[AS_TRAINED].estimates["auc"]
        gains.append(gain.named("auc"))
    owners = list(fitted.own) if fitted else []
    return CalibrationSummary(
        split=split,
        metrics=pd.DataFrame.from_dict(metrics, orient="index"),
        reliability={stage: scored.reliability for stage, scored in pooled.items()},
        sites=pd.DataFrame(
            _sites(scores, stages, fitted) if fitted and scores.target.is_exclusive else ()
        ),
        thresholds=pd.DataFrame(_thresholds(scores, last, owners, aim) if with_thresholds else ()),
        positives=_positives(scores, last) if with_thresholds else 0,
        shares=scores.pooled(split, last).positive_shares,
        warm_up_gain=pd.DataFrame(gains),
    )


def _metrics(pooled: PooledScores) -> dict[str, float]:
    return named(pooled.estimates | pooled.calibration_errors)


def _sites(
    scores: HeldOutScores, stages: Mapping[str, ScoringSpecs], fitted: ScoringSpecs
) -> Iterator[dict[str, object]]:
    split = scores.splits[0]
    shown = scores.among(scores.holding(split)[:MOST_SITES])
    before, after = (shown.own(split, stages[stage]) for stage in (AS_TRAINED, CALIBRATED))
    for site, figures in after.items():
        view, errors = fitted.of(site), before[site].calibration_errors
        yield {
            "site": site,
            "temperature": view.temperature,
            "warmed_up": view.is_warmed,
            "threshold": math.nan if view.threshold is None else view.threshold,
            **{f"ece_before{end}": errors[f"ece{end}"] for end in ("", "_low", "_high")},
            **figures.metrics,
            **figures.calibration_errors,
        }


def _positives(scores: HeldOutScores, views: ScoringSpecs) -> int:
    """Count the left-out images of the positive class."""
    model = next(iter(views.own.values()), views.usual).model
    return 0 if scores.column is None else int(scores.class_counts(LEFT_OUT, model)[scores.column])


def _thresholds(
    scores: HeldOutScores, views: ScoringSpecs, owners: Sequence[str], aim: Aim | None
) -> Iterator[dict[str, float]]:
    """Give the figures at other sensitivities. Each of the `owners` has a threshold of its own."""
    if not _positives(scores, views):
        return
    common, by_site = scores.score_counts(LEFT_OUT, views), {}
    for site in owners:
        site_scores = scores.among([site])
        by_site[site] = (
            site_scores.score_counts(LEFT_OUT, views) if _positives(site_scores, views) else common
        )

    def at(view: ScoringSpec, counts: ScoreCounts, target: float) -> ScoringSpec:
        wanted = Aim("sensitivity", target, by_group=bool(aim and aim.by_group))
        return view.model_copy(update={"threshold": counts.threshold(wanted)})

    for target in sorted(
        {*_TARGETS, *([aim.value] if aim and aim.metric == "sensitivity" else [])}
    ):
        usual = at(views.usual, common, target)
        moved = {site: at(views.of(site), counts, target) for site, counts in by_site.items()}
        decided = scores.pooled(scores.splits[0], ScoringSpecs(usual=usual, own=moved))
        threshold = math.nan if owners or usual.threshold is None else usual.threshold
        yield {"target": target, "threshold": threshold, **_metrics(decided)}


_MODELS: dict[str, Model] = {AS_TRAINED: "trained", WARMED_UP: "warmed", CALIBRATED: "calibrated"}


@dataclass(frozen=True, repr=False)
class Calibrated(Result):
    """A run's calibration, and what it changes.

    Attributes:
        adjustments: The `temperature`, `offsets` and `threshold` of each site with its own; under
            None, the rest's.
        metrics: One row for each stage, from `as trained` to `calibrated`.
        predictions: The run's once for each `Stage`. `with warm-up` is there even if not kept.
        left_out: The same for training images, each scored by the head that lacks its group.
        source: What it was fitted on, in words.
        notes: What was decided, and why.
    """

    run: Run
    settings: Calibration
    source: str
    adjustments: dict[str | None, Adjustment]
    predictions: pd.DataFrame
    notes: list[str]
    left_out: pd.DataFrame | None = field(default=None, kw_only=True)

    @classmethod
    def stored(cls, run: Run) -> "Calibrated | None":
        first = cls._of_one_fold(run)
        return first and first.with_other_folds()

    def with_other_folds(self) -> "Calibrated":
        """Add the other folds' test rows, if each has been calibrated."""
        if not (others := [*map(self._of_one_fold, self.run.folds[1:])]):
            return self
        if None in others:
            note = "This is of one fold. Calibrate the run again for all."
            return replace(self, notes=[*self.notes, note])
        tables = [one.run.with_fold(one.predictions) for one in (self, *filter(None, others))]
        note = (
            "Each fold's model has its own calibration; the first's is named here. The table of "
            "thresholds tries the first's on all, and so is a little optimistic."
        )
        return replace(self, predictions=joined_folds(tables), notes=[*self.notes, note])

    @classmethod
    def _of_one_fold(cls, run: Run) -> "Calibrated | None":
        if (stored := read_calibration(run.model_dir)) is None:
            return None
        name, adjustments, facts = stored
        settings, rows = Calibration(**facts["settings"]), run.table(stages_file(name))
        if "Decision" in rows:
            rows = _with_thresholds(rows, adjustments)
        is_training = rows["split"] == "train"
        parts = (adjustments, rows[~is_training], facts["notes"])
        return cls(run, settings, facts["source"], *parts, left_out=rows[is_training])

    @cached_property
    def held_out(self) -> dict[str, pd.DataFrame]:
        """The test rows of each stage, or the best that the run has."""
        rows = self.predictions[self.predictions["split"] == held_out_split(self.predictions)]
        stages = {name: rows[rows["Stage"] == name].sort_values("image_id") for name in STAGES}
        whole = {
            name: stage_rows
            for name, stage_rows in stages.items()
            if len(stage_rows) == len(stages[AS_TRAINED])
        }
        return whole | {AS_TRAINED: self.run.bundle.target.decided(whole[AS_TRAINED])}

    def figures(self, rows: pd.DataFrame) -> dict[str, Estimate]:
        """Return each metric of some of `predictions`, with its `value` and `interval`."""
        pooled = self.run.scores().of(rows)
        return pooled.estimates | pooled.calibration_errors

    @property
    def metrics(self) -> pd.DataFrame:
        """One row for each stage: `ece`, `brier`, `auc` and so on, with `_low` and `_high`."""
        return self.summary.metrics

    @cached_property
    def summary(self) -> CalibrationSummary:
        """The figures, with the `reliability` bins, the `sites`, and the `thresholds` on offer."""
        by_stage = dict(iter(pd.concat([self.predictions, self.left_out]).groupby("Stage")))
        tables = {_MODELS[stage]: by_stage[stage] for stage in self.held_out}
        stages = {
            stage: ScoringSpecs(usual=ScoringSpec(model=_MODELS[stage])) for stage in self.held_out
        }
        fitted = {
            owner: ScoringSpec(model="warmed" if rule.statistics else "trained", **dict(rule.plain))
            for owner, rule in self.adjustments.items()
        }
        scores, views = replace(self.run.scores(), tables=tables), as_views(fitted)
        aim = load_params(self.run.params, {"evaluate.calibration": self.settings.model_dump()}).aim
        return summarize_calibration(scores, stages, views if fitted else None, aim)

    def __repr__(self) -> str:
        lines = (
            f"  {owner or 'shared'}: temperature {rule.temperature:.3g}"
            + (f", threshold {rule.threshold:.3g}" if rule.threshold is not None else "")
            + (", warmed up" if rule.statistics else "")
            for owner, rule in self.adjustments.items()
        )
        return "\n".join([f"Calibrated on {self.source}", *lines])


def _with_thresholds(rows: pd.DataFrame, adjustments: Adjustments) -> pd.DataFrame:
    """Migrate a table from before 0.3.0, which had decisions and not the rule behind them."""
    shared = adjustments.get(None, Adjustment())
    thresholds = [adjustments.get(client, shared).threshold for client in rows["client"]]
    column = pd.Series(thresholds, rows.index, float).where(rows["Stage"] == CALIBRATED)
    return rows.rename(columns={"Decision": DECISION}).assign(**{THRESHOLD: column})
