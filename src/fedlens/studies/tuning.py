"""A hyperparameter search with Optuna, on validation data only.

Each trial is drawn from a copy of the study in memory, with a seed of its own, and stored only once
it has ended. So an interrupted search draws the same trial again, whose run goes on from its
checkpoint, and the storage never holds a trial that is running for ever.
"""

import logging
import math
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from fedlens.data.cohort import Cohort, prepare, with_kind
from fedlens.errors import (
    DataError,
    FederationError,
    ModelError,
    ParamsError,
    StorageError,
    short_path,
)
from fedlens.experiments.plan import resolve
from fedlens.experiments.recording import run_name, run_rounds
from fedlens.experiments.redaction import effective_params
from fedlens.experiments.simulation import Simulation
from fedlens.experiments.tracking import tracked_run
from fedlens.experiments.workspace import Workspace, locked, open_workspace, run_key
from fedlens.methods.base import selecting
from fedlens.methods.coordinator import Row
from fedlens.metrics.intervals import exact_values
from fedlens.params import Params, load_params
from fedlens.params.loading import for_a_study, without_studies
from fedlens.progress import log, quiet
from fedlens.seeds import derive_seed
from fedlens.storage.files import signature, staged, writing
from fedlens.studies.cluster import Cluster, WorkerLost, connect
from fedlens.studies.folder import StudyFolder
from fedlens.studies.search import Search
from fedlens.studies.space import check_space, suggest_overrides
from fedlens.studies.study_run import reason
from fedlens.targets.metric import Criterion

_RANDOM_TRIALS = 5


def tune(params: Params, jobs: int = 1, cluster: str | None = None) -> Search:
    """Search `tuning.space` for the best validation `train.select_metric`. No test image is scored.

    Args:
        params: Params with a `tuning` section.
        jobs: On a cluster, the trials at a time on each node.
        cluster: The `host:port` of a Ray cluster that is up already.

    Returns:
        The search, with its `trials` and its `best_params`.

    Examples:
        >>> import fedlens
        >>> tuning = {"space": {"train.lr": {"low": 0.001, "high": 0.1}}, "trials": 2}
        >>> search = fedlens.tune(fedlens.example_params({"tuning": tuning}))
        >>> len(search.trials), 0.001 <= search.best_params.train.lr <= 0.1
        (2, True)
    """
    check_space(params := for_a_study(params))
    if jobs != 1 and not (cluster and jobs > 1):
        raise ParamsError("A search runs one trial at a time. Leave JOBS out, or name a CLUSTER.")
    settings, cohort = params.tuning, without_test_images(prepare(params))
    params = with_kind(params, cohort.target.kind)
    _require_validation(params, cohort)
    searched = settings.model_dump(include={"space", "prune"})
    folder = StudyFolder.of(
        settings.name, run_key(params, cohort), searched, params.tracking.experiment
    )
    tags = {"fedlens.kind": "tuning"}
    with (
        locked(folder.folder, "search"),
        tracked_run(
            folder, params.tracking.experiment, run_name(settings.name, cohort.synthetic), tags
        ) as parent,
        stored_study(folder, params, selecting(cohort.target, params)) as stored,
        connect(cluster, jobs, [params]) if cluster else nullcontext() as nodes,
    ):
        done, batch = len(stored.trials), nodes.places if nodes else 1
        log.info(f"{settings.name}: {settings.trials} trials, {done} finished already")
        for first in range(done, settings.trials, batch):
            calls, known = [], stored.trials
            for number in range(first, min(first + batch, settings.trials)):
                # Those that run beside it hold their numbers, and the sampler passes over them.
                beside = [optuna.create_trial(state=TrialState.FAIL)] * (number - first)
                study = _copy(stored.direction, known + beside, params)
                calls.append((study, params, cohort, folder.ticket, parent.child_tags(str(number))))
            for trial, workspace in _run_batch(calls, nodes):
                stored.add_trial(trial)
                workspace.remove()
                _announce(trial, params)
        copy = _copy(stored.direction, stored.trials, params)
        search = Search(params, parent.run_id, folder.folder, copy, cohort.synthetic)
        if not search.study.get_trials(states=[TrialState.COMPLETE]):
            raise FederationError(f"No trial finished. {next(iter(search.failures.values()), '')}")
        search.save(parent)
        parent.failed = bool(search.failures)
    log.info(f"Trials, figures and the best params: {short_path(search.folder)}")
    return search


def _require_validation(params: Params, cohort: Cohort) -> None:
    needed = 1 if selecting(cohort.target, params).by_chance is None else 2
    if cohort.manifest.query("split == 'val'")["label"].nunique() < needed:
        raise DataError(
            f"Validation {params.train.select_metric} is undefined, for want of validation images "
            "or of a second class among them. Raise data.split.val."
        )


def _copy(direction: StudyDirection, trials: list[FrozenTrial], params: Params) -> optuna.Study:
    """Copy the study, with the sampler and pruner for the next trial."""
    seed = derive_seed(params.seed, len(trials), "trial") % 2**32
    warmup = params.train.last_round // 4
    study = optuna.create_study(
        direction=direction,
        sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed),
        pruner=optuna.pruners.MedianPruner(_RANDOM_TRIALS, warmup)
        if params.tuning.prune
        else optuna.pruners.NopPruner(),
    )
    study.add_trials(trials)
    return study


def _next_trial(
    study: optuna.Study, params: Params, cohort: Cohort, ticket: str, tags: dict[str, str]
) -> tuple[FrozenTrial, Workspace]:
    trial = study.ask()
    overrides = suggest_overrides(trial, params.tuning.space)
    with open_workspace(signature(ticket, trial.number, overrides)) as workspace:
        try:
            trial_params = load_params(without_studies(params), overrides)
            value = run_trial(trial, trial_params, cohort, workspace, tags)
        except (StorageError, ModelError):  # A full disk or no connection says nothing of a trial.
            raise
        except Exception as error:
            trial.set_user_attr("error", reason(error))
            return study.tell(trial, state=TrialState.FAIL), workspace
    state = TrialState.PRUNED if value is None else TrialState.COMPLETE
    return study.tell(trial, value, state), workspace


def _run_batch(calls: list[tuple], cluster: Cluster | None) -> list[tuple[FrozenTrial, Workspace]]:
    if cluster is None:
        return [_next_trial(*call) for call in calls]
    ended = dict(cluster.map(_next_trial, calls))
    if lost := [result for result in ended.values() if isinstance(result, WorkerLost)]:
        raise FederationError(f"A trial's process was lost: {lost[0]} The same command goes on.")
    return [ended[index] for index in range(len(calls))]


def _announce(trial: FrozenTrial, params: Params) -> None:
    place = f"trial {trial.number:{len(str(params.tuning.trials))}}"
    if trial.state == TrialState.FAIL:
        log.warning(f"{place} failed: {trial.user_attrs['error']}")
    elif trial.state == TrialState.PRUNED:
        log.info(f"{place}  pruned after round {trial.last_step}")
    else:
        log.info(f"{place}  val {params.train.select_metric} {trial.value:.3f}")


def without_test_images(cohort: Cohort) -> Cohort:
    return replace(cohort, manifest=cohort.manifest.query("split in ('train', 'val')"))


def run_trial(
    trial: optuna.Trial,
    params: Params,
    cohort: Cohort,
    workspace: Workspace,
    tags: Mapping[str, str],
) -> float | None:
    """Return the kept model's validation metric, or None if the trial was pruned."""
    key = f"val/{selecting(cohort.target, params).key}"

    def consider(row: Row) -> None:
        if not math.isnan(row[key]):
            trial.report(row[key], int(row["round"]))
            if row["round"] < params.train.last_round and trial.should_prune():
                raise optuna.TrialPruned

    params = (simulation := Simulation(resolve(params, cohort))).params
    name = f"trial {trial.number}"
    with tracked_run(workspace, params.tracking.experiment, name, tags) as tracker:
        trial.set_user_attr("run_id", tracker.run_id)
        tracker.log_params(effective_params(params))
        try:
            with quiet(logging.ERROR):
                outcome = run_rounds(simulation, workspace, tracker, consider)
        except optuna.TrialPruned:
            tracker.set_tag("pruned", "true")
            return None
        # As trained, like the rounds: these images have set the calibration.
        rows = simulation.served.scores.tables["trained"].query("split == 'val'")
        kept = exact_values(cohort.target.cases(rows), cohort.target, params.evaluate)
        metrics = {f"val/{name}": value for name, value in kept.items()}
        tracker.log_metrics(metrics, 0, outcome.history["seconds"].sum())
    return metrics[key]


STORAGE = "optuna.db"
SHARED_STORAGE = "FEDLENS_OPTUNA_STORAGE"
_FAILURES = (SQLAlchemyError, optuna.exceptions.StorageInternalError)


@contextmanager
def stored_study(folder: StudyFolder, params: Params, metric: Criterion) -> Iterator[optuna.Study]:
    verbosity, url = optuna.logging.get_verbosity(), os.environ.get(SHARED_STORAGE)
    optuna.logging.set_verbosity(logging.ERROR)
    direction = StudyDirection.MAXIMIZE if metric.higher_is_better else StudyDirection.MINIMIZE
    try:
        with (
            _in_database(url, folder.folder.name, direction)
            if url
            else _in_file(folder.folder / STORAGE, params.tuning.name, direction)
        ) as study:
            yield study
    finally:
        optuna.logging.set_verbosity(verbosity)


@contextmanager
def _in_database(url: str, name: str, direction: StudyDirection) -> Iterator[optuna.Study]:
    # Not the error's own text, which may hold a password.
    failure = StorageError(
        f"The database in {SHARED_STORAGE} cannot be used. Check the URL, that the database is up, "
        "and that its driver is installed."
    )
    try:
        study = optuna.create_study(
            storage=url, study_name=name, direction=direction, load_if_exists=True
        )
    except (*_FAILURES, ImportError):
        raise failure from None
    try:
        yield study
    except _FAILURES:
        raise failure from None


@contextmanager
def _in_file(path: Path, name: str, direction: StudyDirection) -> Iterator[optuna.Study]:
    try:
        if not path.exists():  # Made aside: half a schema could never be opened.
            with writing(path.parent), staged(path) as scratch, _storage(scratch) as storage:
                optuna.create_study(storage=storage, study_name=name, direction=direction)
        with _storage(path) as storage:
            yield optuna.load_study(storage=storage, study_name=name)
    except _FAILURES as error:
        raise StorageError(
            f"{path} cannot be read or written ({type(error).__name__}). Free some space and run "
            "the same command; if the file is damaged, delete it to search anew."
        ) from error


@contextmanager
def _storage(path: Path) -> Iterator[optuna.storages.RDBStorage]:
    # By function and not by URL, in which a '?' or '%' in the folder's name would have a meaning.
    connect = {"creator": lambda: sqlite3.connect(path)}
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connect)
    try:
        yield storage
    finally:
        storage.engine.dispose()
