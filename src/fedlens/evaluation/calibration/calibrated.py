"""A run's calibration: how it is stored, and what it changes."""

import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fedlens.evaluation.calibration import summary as summaries
from fedlens.evaluation.calibration.summary import (
    AS_TRAINED,
    CALIBRATED,
    STAGES,
    CalibrationSummary,
)
from fedlens.evaluation.choice import held_out_split
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import update_logged_bundle
from fedlens.experiments.workspace import locked
from fedlens.metrics.calibration import calibration_errors, reliability, threshold_for
from fedlens.metrics.intervals import DECISION, Estimate, estimate, labels_and_probabilities, named
from fedlens.models.adjustment import Adjustment, read_calibration, write_calibration
from fedlens.params.evaluate import Calibration
from fedlens.storage.files import staged, writing


@dataclass(frozen=True, repr=False)
class Calibrated:
    run: Run
    settings: Calibration
    source: str
    """What it was fitted on, in words."""
    adjustments: dict[str | None, Adjustment]
    """The `temperature` and `threshold` of each site with its own; under None, the rest's."""
    predictions: pd.DataFrame
    """The run's predictions once for each `Stage`. `with warm-up` is there even if not kept."""
    notes: list[str]

    @classmethod
    def stored(cls, run: Run) -> "Calibrated | None":
        if (found := read_calibration(run.model_dir)) is None:
            return None
        name, adjustments, facts = found
        settings, predictions = Calibration(**facts["settings"]), run.table(_file_name(name))
        return cls(run, settings, facts["source"], adjustments, predictions, facts["notes"])

    def store(self) -> None:
        """The bundle's description is replaced last, and names the files that belong to it."""
        run, name = self.run, uuid.uuid4().hex[:12]
        facts = {"settings": self.settings.model_dump(), "source": self.source, "notes": self.notes}
        with locked(run.folder, "run"):
            with writing(run.folder):
                with staged(kept := run.folder / _file_name(name)) as scratch:
                    self.predictions.reset_index(drop=True).to_parquet(scratch)
                files = write_calibration(run.model_dir, name, self.adjustments, facts)
                for older in set(run.folder.glob(_file_name("*"))) - {kept}:
                    older.unlink()
            if run.model_uri:
                update_logged_bundle(run.run_id, files)

    @cached_property
    def held_out(self) -> dict[str, pd.DataFrame]:
        """By stage: the test rows, or the best that the run has."""
        rows = self.predictions[self.predictions["split"] == held_out_split(self.predictions)]
        stages = {name: rows[rows["Stage"] == name].sort_values("image_id") for name in STAGES}
        whole = {name: own for name, own in stages.items() if len(own) == len(stages[AS_TRAINED])}
        return whole | {AS_TRAINED: whole[AS_TRAINED].drop(columns=DECISION, errors="ignore")}

    def figures(self, rows: pd.DataFrame) -> dict[str, Estimate]:
        bundle, resamples = self.run.bundle, self.run.params.evaluate.resamples
        scoring = (rows, bundle.classes, bundle.positive, resamples)
        return estimate(*scoring) | calibration_errors(*scoring)

    @property
    def metrics(self) -> pd.DataFrame:
        """One row for each stage: `ece`, `brier`, `auc` and so on, with `_low` and `_high`."""
        return self.summary.metrics

    @cached_property
    def summary(self) -> CalibrationSummary:
        classes, positive, stages = self.run.bundle.classes, self.run.bundle.positive, self.held_out
        figures = {stage: self.figures(rows) for stage, rows in stages.items()}
        stage, last = list(stages.items())[-1]
        val = self.predictions[self.predictions["Stage"] == stage].query("split == 'val'")
        return CalibrationSummary(
            split=held_out_split(self.predictions),
            metrics=summaries.by_stage(figures),
            reliability={s: reliability(rows, classes, positive) for s, rows in stages.items()},
            sites=pd.DataFrame(self._sites() if self.adjustments else ()),
            thresholds=pd.DataFrame(self._thresholds(val, last)),
            positives=val["label"].eq(positive).sum(),
            shares=(last[f"p_{positive}"].mean(), last["label"].eq(positive).mean())
            if positive
            else None,
            warm_up_gain=summaries.warm_up_gain(figures),
        )

    def _sites(self) -> Iterator[dict[str, object]]:
        before, after = self.held_out[AS_TRAINED], self.held_out[CALIBRATED]
        for site in sorted(before["client"].unique())[: summaries.MOST_SITES]:
            own = self.adjustments.get(site) or self.adjustments[None]
            yield {
                "site": site,
                "temperature": own.temperature,
                "warmed_up": bool(own.statistics),
                "threshold": math.nan if own.threshold is None else own.threshold,
                **self.figures(before[before["client"] == site])["ece"].named("ece_before"),
                **named(self.figures(after[after["client"] == site])),
            }

    def _thresholds(self, val: pd.DataFrame, test: pd.DataFrame) -> Iterator[dict[str, float]]:
        classes, positive = self.run.bundle.classes, self.run.bundle.positive
        if positive is None or not (is_positive := (val["label"] == positive).to_numpy()).any():
            return
        probabilities = labels_and_probabilities(test, classes)[1]
        for target in summaries.targets(self.settings.sensitivity):
            threshold = threshold_for(target, is_positive, val[f"p_{positive}"].to_numpy())
            decided = Adjustment(threshold=threshold).decide(probabilities, classes.index(positive))
            found = self.figures(test.assign(**{DECISION: [classes[index] for index in decided]}))
            yield {"target": target, "threshold": threshold, **named(found)}

    def __repr__(self) -> str:
        return f"Calibrated on {self.source}: {self.adjustments}"


def _file_name(name: str) -> str:
    return f"calibration-{name}.parquet"
