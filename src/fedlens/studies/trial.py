"""One trial of a search: a tracked run that never sees a test image, and that can be pruned."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import optuna

from fedlens.analysis.intervals import labels_and_probabilities
from fedlens.analysis.metrics import score
from fedlens.data.cohort import Cohort
from fedlens.experiments.recording import run_rounds
from fedlens.experiments.redaction import flatten, shareable_params
from fedlens.experiments.simulation import Simulation
from fedlens.experiments.tracking import tracked_run
from fedlens.experiments.workspace import Workspace
from fedlens.federation.server import Row
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.progress import quiet


def without_test_images(cohort: Cohort) -> Cohort:
    return replace(cohort, manifest=cohort.manifest.query("split in ('train', 'val')"))


def run_trial(
    trial: optuna.Trial,
    params: Params,
    cohort: Cohort,
    workspace: Workspace,
    tags: Mapping[str, str],
) -> float | None:
    """The kept model's validation metric, or None if the trial was pruned."""
    key = f"val/{params.train.select_metric}"

    def consider(row: Row) -> None:
        if not math.isnan(row[key]):
            trial.report(row[key], int(row["round"]))
            if row["round"] < params.train.last_round and trial.should_prune():
                raise optuna.TrialPruned

    simulation = Simulation(params, cohort, Engine(params, len(cohort.classes)))
    name = f"trial {trial.number}"
    with tracked_run(workspace, params.tracking.experiment, name, tags) as tracker:
        trial.set_user_attr("run_id", tracker.run_id)
        tracker.log_params(flatten(shareable_params(params)))
        try:
            with quiet(logging.ERROR):
                outcome = run_rounds(simulation, workspace, tracker, consider)
        except optuna.TrialPruned:
            tracker.set_tag("pruned", "true")
            return None
        kept = score(*labels_and_probabilities(outcome.predictions, cohort.classes))
        metrics = {f"val/{name}": value for name, value in kept.items()}
        tracker.log_metrics(metrics, 0, outcome.history["seconds"].sum())
    return metrics[key]
