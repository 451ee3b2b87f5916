"""One tracked run, which goes on from its last round if it was interrupted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from fedlens.data.cohort import Cohort, prepare
from fedlens.experiments import run as stored
from fedlens.experiments.recording import introduce, publish, run_rounds, write_run
from fedlens.experiments.redaction import flatten, shareable_params
from fedlens.experiments.rounds import Outcome
from fedlens.experiments.run import Run, load_run
from fedlens.experiments.simulation import Simulation
from fedlens.experiments.tracking import tracked_run
from fedlens.experiments.workspace import (
    Workspace,
    open_workspace,
    run_key,
)
from fedlens.metrics.classification import score
from fedlens.metrics.intervals import estimate, labels_and_probabilities
from fedlens.metrics.patients import by_unit
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.evaluate import Evaluate
from fedlens.params.unused import unused_settings
from fedlens.progress import log
from fedlens.storage.files import signature, staged, writing
from fedlens.storage.locations import runs_folder
from fedlens.strategies import sums_securely


@dataclass(frozen=True)
class TrackingOptions:
    """How a run is filed in MLflow, and who hears of it."""

    tags: Mapping[str, str] = field(default_factory=dict)
    with_model: bool = True
    """Whether MLflow gets the model and figures. The run's folder always has the model."""
    record: Callable[[Run], None] | None = None
    """Notes the finished run elsewhere, while an interruption would still lead back to it."""


def train(params: Params) -> Run:
    """Federate in this process, track the run in MLflow, and store it in `runs/`."""
    cohort = prepare(params)
    for sentence in unused_settings(params, len(cohort.layouts)):
        log.warning(sentence)
    return train_on(cohort, params, TrackingOptions())


def train_on(
    cohort: Cohort,
    params: Params,
    options: TrackingOptions,
    simulate: Callable[[Params, Cohort, Engine], Simulation] = Simulation,
) -> Run:
    engine = Engine(params, len(cohort.classes))
    simulation = simulate(params, cohort, engine)
    name, tags = introduce(params, engine, cohort.fingerprint, cohort.synthetic)
    tags |= options.tags
    key = signature(run_key(params, cohort), params.tracking.model_dump(), dict(options.tags))
    with open_workspace(key) as workspace:
        with tracked_run(workspace, params.tracking.experiment, name, tags) as tracker:
            tracker.log_params(flatten(shareable_params(params)))
            if (runs_folder() / tracker.run_id).exists():
                log.info(f"Run {tracker.run_id} had finished before the interruption")
            else:
                outcome = run_rounds(simulation, workspace, tracker)
                _store(tracker.run_id, simulation, outcome, workspace, bool(options.tags))
            run = publish(load_run(tracker.run_id), tracker, options.with_model)
        if options.record:
            options.record(run)
            workspace.remove()
        else:
            workspace.finish()
    return replace(run, params=params)  # These still know which keys were set by hand.


def _store(
    run_id: str, simulation: Simulation, outcome: Outcome, workspace: Workspace, auxiliary: bool
) -> None:
    params, cohort, engine = simulation.params, simulation.cohort, simulation.engine
    metrics = final_metrics(outcome, cohort, params.evaluate)
    metrics["model/trainable_share"] = engine.trainable_share
    if not params.privacy.dp:  # There, it would tell of the secret sampling.
        metrics["cache/views_computed"] = engine.views_computed
    folder = runs_folder() / run_id
    facts = (outcome.notes, cohort.fingerprint, "", auxiliary, sums_securely(params))
    run = Run(run_id, folder, params, metrics, *facts)
    with writing(folder), staged(folder, within=workspace.folder) as scratch:
        write_run(run, simulation, outcome, scratch)
        cohort.manifest.to_parquet(scratch / stored.MANIFEST)
        outcome.predictions.to_parquet(scratch / stored.PREDICTIONS)


def final_metrics(outcome: Outcome, cohort: Cohort, settings: Evaluate) -> dict[str, float]:
    metrics = outcome.metrics
    scored = by_unit(outcome.predictions, cohort.classes, cohort.positive, settings)
    for split, rows in scored.groupby("split"):
        for name, found in estimate(
            rows, cohort.classes, cohort.positive, settings.resamples
        ).items():
            metrics |= found.named(f"{split}/{name}")
        for client, own in rows.groupby("client"):
            metrics |= {f"site/{client}/{split}/{k}": v for k, v in _score(own, cohort).items()}
    return metrics


def _score(rows: pd.DataFrame, cohort: Cohort) -> dict[str, float]:
    positive = None if cohort.positive is None else cohort.classes.index(cohort.positive)
    return score(*labels_and_probabilities(rows, cohort.classes), positive)
