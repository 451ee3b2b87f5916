"""One tracked run, which goes on from its last round if it was interrupted."""

import os
import platform
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fedlens import __version__
from fedlens.data.cohort import Cohort, prepare
from fedlens.errors import FederationError
from fedlens.experiments import run as stored
from fedlens.experiments.final_metrics import final_metrics
from fedlens.experiments.publish import publish
from fedlens.experiments.redaction import flatten, shareable_params
from fedlens.experiments.rounds import Outcome, Rounds
from fedlens.experiments.run import Run, load_run, write_summary
from fedlens.experiments.simulation import Simulation
from fedlens.experiments.tracking import Tracker, tracked_run
from fedlens.experiments.workspace import (
    CHECKPOINT,
    LAST_GOOD_MODEL,
    Workspace,
    open_workspace,
    run_key,
)
from fedlens.federation.server import Row
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.privacy import DEFAULTED_UNDER_DP
from fedlens.params.unused import unused_settings
from fedlens.progress import log
from fedlens.storage.files import signature, staged, writing
from fedlens.storage.locations import runs_folder
from fedlens.strategies import sums_securely

_LIBRARIES = ("torch", "torchvision", "timm", "flwr", "mlflow", "numpy", "pillow")


@dataclass(frozen=True)
class Filing:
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
    return train_on(cohort, params, Filing())


def train_on(
    cohort: Cohort,
    params: Params,
    filing: Filing,
    simulate: Callable[[Params, Cohort, Engine], Simulation] = Simulation,
) -> Run:
    engine = Engine(params, len(cohort.classes))
    simulation = simulate(params, cohort, engine)
    name, tags = introduce(params, engine, cohort.fingerprint, cohort.synthetic)
    tags |= filing.tags
    key = signature(run_key(params, cohort), params.tracking.model_dump(), dict(filing.tags))
    with open_workspace(key) as workspace:
        with tracked_run(workspace, params.tracking.experiment, name, tags) as tracker:
            tracker.log_params(flatten(shareable_params(params)))
            if (runs_folder() / tracker.run_id).exists():
                log.info(f"Run {tracker.run_id} had finished before the interruption")
            else:
                outcome = run_rounds(simulation, workspace, tracker)
                _store(tracker.run_id, simulation, outcome, workspace, bool(filing.tags))
            run = publish(load_run(tracker.run_id), tracker, filing.with_model)
        if filing.record:
            filing.record(run)
            workspace.remove()
        else:
            workspace.finish()
    return replace(run, params=params)  # These still know which keys were set by hand.


def run_name(name: str, synthetic: bool) -> str:
    return f"{name} (synthetic)" if synthetic else name


def introduce(
    params: Params, engine: Engine, fingerprint: str, synthetic: bool
) -> tuple[str, dict[str, str]]:
    """Say what is about to train, and return its name and tags for MLflow."""
    log.info(
        f"{params.train.strategy} on {params.model.label}: {engine.trainable_parameters:,} of "
        f"{engine.parameters:,} parameters train ({engine.compute})"
    )
    tags = {
        "data.fingerprint": fingerprint,
        "data.synthetic": str(synthetic).lower(),
        "model.frozen_digest": engine.frozen_digest,
        "runtime.compute": str(engine.compute),
        **_versions(),
    }
    if dp := params.privacy.dp:
        tags["privacy.guarantee"] = "none: seeded noise" if dp.reproducible else f"per {dp.unit}"
        settings = ", ".join(f"{key} {getattr(params.train, key)}" for key in DEFAULTED_UNDER_DP)
        log.info(f"DP-SGD per {dp.unit}, with {settings}")
    name = params.tracking.run_name or f"{params.train.strategy} {params.model.label}"
    return run_name(name, synthetic), tags


@cache
def _versions() -> dict[str, str]:
    versions = {"fedlens": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in _LIBRARIES}
    return {f"version.{name}": number for name, number in versions.items()}


def run_rounds(
    rounds: Rounds,
    workspace: Workspace,
    tracker: Tracker,
    on_round: Callable[[Row], None] = lambda _: None,
) -> Outcome:
    if (workspace.folder / CHECKPOINT).exists():
        log.info(f"Going on with the unfinished run {tracker.run_id}")
    last, seconds = rounds.params.train.last_round, 0.0

    def report(row: Row) -> None:
        nonlocal seconds
        number, seconds = int(row["round"]), seconds + row["seconds"]
        tracker.log_metrics(
            {k: v for k, v in row.items() if k != "round"}, number, seconds, "round/"
        )
        shown = {"train/loss": "train loss", "val/loss": "val loss", "val/auc": "val AUC"}
        shown["privacy/epsilon"] = "epsilon"
        figures = "  ".join(f"{text} {row[key]:.3f}" for key, text in shown.items() if key in row)
        figures = figures.replace("nan", "undefined")
        log.info(f"round {number:{len(str(last))}}/{last}  {figures}  {row['seconds']:.1f} s")
        on_round(row)

    try:
        outcome = rounds.run(workspace.folder, report, checkpoints=True)
    except FederationError as error:
        if (number := rounds.roll_back()) is None:
            raise
        folder = workspace.folder / LAST_GOOD_MODEL
        shutil.rmtree(folder, ignore_errors=True)
        with writing(folder), staged(folder) as scratch:
            rounds.save_model(scratch)
        raise FederationError(
            f"{error} The checkpoint after round {number} stays, and the model kept until then is "
            f"in {os.path.relpath(folder)}."
        ) from error
    tracker.flush()  # Once the run is stored, a resume no longer replays its rounds.
    for note in outcome.notes:
        log.warning(note)
    return outcome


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


def write_run(run: Run, rounds: Rounds, outcome: Outcome, folder: Path) -> None:
    """All that holds nothing of single images."""
    rounds.save_model(folder / stored.MODEL)
    outcome.history.to_parquet(folder / stored.HISTORY)
    if outcome.accounts:
        outcome.accounts.save(folder / stored.LEDGERS)
    write_summary(run, folder / stored.SUMMARY, run.params.model_dump(mode="json"))
