"""A deployed run's evaluation, comparison and calibration, as its sites gave them."""

from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from fedlens.errors import StaysAtSites
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.fairness import gap_table
from fedlens.experiments.baselines import Comparison
from fedlens.experiments.evidence import Evidence
from fedlens.experiments.run import Run
from fedlens.metrics.calibration import CalibrationSummary
from fedlens.metrics.results import Results
from fedlens.models.adjustment import read_calibration


def as_gathered(run: Run, overrides: Overrides) -> Run:
    """Return the run with the settings that the sites were last asked with."""
    settings = Evidence.read(run.folder).settings
    run = replace(run, params=run.params.model_copy(update={"evaluate": settings}))
    if with_settings(run, overrides).params.evaluate.model_dump() != settings.model_dump():
        raise _ask_the_sites(run, "Other settings need", " key=value")
    return run


def _ask_the_sites(run: Run, what: str, more: str = "") -> StaysAtSites:
    return StaysAtSites(
        f"{what} the sites, which hold this run's scores. Ask them with: fedlens coordinator "
        f"evaluate {run.run_id}{more}"
    )


@dataclass(frozen=True, repr=False)
class DeployedComparison(Comparison):
    evidence: Evidence

    @classmethod
    def of(cls, run: Run) -> "DeployedComparison":
        evidence = Evidence.read(run.folder)
        if evidence.comparison is None:
            raise _ask_the_sites(run, "The comparison was cut short, and needs")
        return cls({"federated": [run]}, evidence.settings, evidence)

    @property
    def roles(self) -> list[str]:
        return [role for role in ("alone", "federated") if role in self.table]

    @cached_property
    def table(self) -> pd.DataFrame:
        return self.evidence.comparison

    @cached_property
    def inputs(self) -> pd.DataFrame:
        return pd.DataFrame() if self.evidence.inputs is None else self.evidence.inputs

    @property
    def notes(self) -> list[str]:
        return list(self.evidence.notes)


@dataclass(frozen=True, repr=False)
class DeployedCalibration(Calibrated):
    """`adjustments` has the shared one. A site's own is in its own copy of the model."""

    gathered: CalibrationSummary

    @classmethod
    def of(cls, run: Run) -> "DeployedCalibration":
        evidence, stored = Evidence.read(run.folder), read_calibration(run.model_dir)
        if not (evidence.calibration and stored):
            raise _ask_the_sites(run, "The calibration was cut short, and needs")
        _, adjustments, facts = stored
        parts = (facts["source"], adjustments, pd.DataFrame(), facts["notes"])
        return cls(run, evidence.settings.calibration, *parts, evidence.calibration)

    @cached_property
    def summary(self) -> CalibrationSummary:
        return self.gathered


@dataclass(frozen=True, repr=False)
class DeployedEvaluation(Evaluation):
    @cached_property
    def evidence(self) -> Evidence:
        return Evidence.read(self.run.folder)

    @cached_property
    def split(self) -> str:
        return self.evidence.split

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return self.evidence.metrics

    @cached_property
    def results(self) -> dict[str, Results]:
        return self.evidence.results

    @cached_property
    def comparison(self) -> Comparison:
        return DeployedComparison.of(self.run)

    @cached_property
    def gaps(self) -> pd.DataFrame:
        return gap_table({}, (), "") if self.evidence.gaps is None else self.evidence.gaps

    @property
    def folds(self) -> int:
        return self.evidence.roster.folds or 1

    @cached_property
    def cross_site(self) -> pd.DataFrame:
        """Empty: the model that a site trains alone stays there."""
        return pd.DataFrame()

    @cached_property
    def lesions(self) -> pd.DataFrame:
        return pd.DataFrame() if self.evidence.lesions is None else self.evidence.lesions

    @property
    def calibration(self) -> Calibrated:
        return DeployedCalibration.of(self.run)

    def _score_warnings(self) -> list[str]:
        return self.evidence.warnings
