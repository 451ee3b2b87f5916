"""A run's calibration: how it is stored, and what it changes."""

import uuid
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fedlens.analysis.calibration import calibration_errors
from fedlens.analysis.intervals import DECISION, Estimate, estimate
from fedlens.evaluation.choice import held_out_split
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import update_logged_bundle
from fedlens.experiments.workspace import locked
from fedlens.models.adjustment import Adjustment
from fedlens.models.calibration_file import read_calibration, write_calibration
from fedlens.params.evaluate import Calibration
from fedlens.storage.files import staged, writing

AS_TRAINED, WARMED_UP, CALIBRATED = STAGES = ("as trained", "with warm-up", "calibrated")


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

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each stage: `ece`, `brier`, `auc` and so on, with `_low` and `_high`."""
        rows = {
            stage: {k: v for name, e in self.figures(own).items() for k, v in e.named(name).items()}
            for stage, own in self.held_out.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    def __repr__(self) -> str:
        return f"Calibrated on {self.source}: {self.adjustments}"


def _file_name(name: str) -> str:
    return f"calibration-{name}.parquet"
