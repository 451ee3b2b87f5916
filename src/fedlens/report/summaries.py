"""The tables that each kind of result shows of itself."""

from functools import singledispatch

import pandas as pd

from fedlens.display.table import Table
from fedlens.evaluation.attacks.audit import Membership
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.validation import Validation
from fedlens.experiments.baselines import Comparison
from fedlens.experiments.run import Run
from fedlens.report import calibration, performance, privacy, results
from fedlens.report.validation_report import checks_table


@singledispatch
def main_tables(result: object) -> list[Table]:
    raise NotImplementedError(f"Register the tables of a {type(result).__name__}.")


@main_tables.register
def _(run: Run) -> list[Table]:
    return [Table(repr(run), pd.DataFrame()), results.metrics_table(run)]


@main_tables.register
def _(comparison: Comparison) -> list[Table]:
    return [results.comparison_table(comparison), *filter(None, [results.inputs_table(comparison)])]


@main_tables.register
def _(evaluation: Evaluation) -> list[Table]:
    return [performance.performance_table(evaluation)]


@main_tables.register
def _(calibrated: Calibrated) -> list[Table]:
    return [calibration.stage_table(calibrated)]


@main_tables.register
def _(audit: Membership) -> list[Table]:
    return [privacy.membership_table({"this run": audit})]


@main_tables.register
def _(validation: Validation) -> list[Table]:
    return [performance.performance_table(validation), checks_table(validation)]
