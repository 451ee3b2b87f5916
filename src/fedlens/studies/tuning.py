"""A hyperparameter search with Optuna, on validation data only.

Each trial is drawn from a copy of the study in memory, with a seed of its own, and stored only once
it has ended. So an interrupted search draws the same trial again, whose run goes on from its
checkpoint, and the storage never holds a trial that is running for ever.
"""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from fedlens.data.cohort import Cohort, prepare
from fedlens.errors import DataError, FederationError, ModelError, StorageError
from fedlens.experiments.tracking import Tracker, tracked_run
from fedlens.experiments.train import run_name
from fedlens.experiments.workspace import Workspace, locked, open_workspace, run_key
from fedlens.params import Params, load_params
from fedlens.params.loading import without_studies
from fedlens.progress import log
from fedlens.seeds import derive_seed
from fedlens.storage.files import signature, staged, writing
from fedlens.studies.folder import StudyFolder
from fedlens.studies.search import Search
from fedlens.studies.space import check_space, suggest_overrides
from fedlens.studies.task import reason
from fedlens.studies.trial import run_trial, without_test_images

STORAGE = "optuna.db"
_RANDOM_TRIALS = 5


def tune(params: Params) -> Search:
    """Search `params.tuning.space` for the best validation `train.select_metric`."""
    check_space(params)
    settings, cohort = params.tuning, without_test_images(prepare(params))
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
        _stored_study(folder.folder / STORAGE, params) as stored,
    ):
        done = len(stored.trials)
        log.info(f"{settings.name}: {settings.trials} trials, {done} finished already")
        for number in range(done, settings.trials):
            with open_workspace(signature(folder.ticket, number)) as workspace:
                trial = _next_trial(stored, params, cohort, workspace, parent)
                stored.add_trial(trial)
                workspace.remove()
            _announce(trial, params)
        search = Search(
            params, parent.run_id, folder.folder, _copy(stored, params), cohort.synthetic
        )
        if not search.study.get_trials(states=[TrialState.COMPLETE]):
            raise FederationError(f"No trial finished. {next(iter(search.failures.values()), '')}")
        search.save(parent)
        parent.failed = bool(search.failures)
    log.info(f"Trials, figures and the best params: {os.path.relpath(search.folder)}")
    return search


def _require_validation(params: Params, cohort: Cohort) -> None:
    needed = 2 if params.train.select_metric == "auc" else 1
    if cohort.manifest.query("split == 'val'")["label"].nunique() < needed:
        raise DataError(
            f"Validation {params.train.select_metric} is undefined, for want of validation images "
            "or of a second class among them. Raise data.split.val."
        )


@contextmanager
def _stored_study(path: Path, params: Params) -> Iterator[optuna.Study]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    minimises = params.train.select_metric == "loss"
    direction = StudyDirection.MINIMIZE if minimises else StudyDirection.MAXIMIZE
    try:
        if not path.exists():  # Made aside: half a schema could never be opened.
            with writing(path.parent), staged(path) as scratch, _storage(scratch) as storage:
                optuna.create_study(
                    storage=storage, study_name=params.tuning.name, direction=direction
                )
        with _storage(path) as storage:
            yield optuna.load_study(storage=storage, study_name=params.tuning.name)
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        raise StorageError(
            f"{path} cannot be read or written ({type(error).__name__}). Free some space and run "
            "the same command; if the file is damaged, delete it to search anew."
        ) from error
    finally:
        optuna.logging.set_verbosity(verbosity)


@contextmanager
def _storage(path: Path) -> Iterator[optuna.storages.RDBStorage]:
    # By function and not by URL, in which a '?' or '%' in the folder's name would have a meaning.
    connect = {"creator": lambda: sqlite3.connect(path)}
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connect)
    try:
        yield storage
    finally:
        storage.engine.dispose()


def _copy(stored: optuna.Study, params: Params) -> optuna.Study:
    """With the sampler and pruner for the next trial."""
    trials = stored.trials
    seed = derive_seed(params.seed, len(trials), "trial") % 2**32
    warmup = params.train.last_round // 4
    study = optuna.create_study(
        direction=stored.direction,
        sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed),
        pruner=optuna.pruners.MedianPruner(_RANDOM_TRIALS, warmup)
        if params.tuning.prune
        else optuna.pruners.NopPruner(),
    )
    study.add_trials(trials)
    return study


def _next_trial(
    stored: optuna.Study, params: Params, cohort: Cohort, workspace: Workspace, parent: Tracker
) -> FrozenTrial:
    study = _copy(stored, params)
    trial = study.ask()
    overrides = suggest_overrides(trial, params.tuning.space)
    try:
        own = load_params(without_studies(params), overrides)
        value = run_trial(trial, own, cohort, workspace, parent.child_tags(str(trial.number)))
    except (StorageError, ModelError):  # A full disk or no connection says nothing of the trial.
        raise
    except Exception as error:
        trial.set_user_attr("error", reason(error))
        return study.tell(trial, state=TrialState.FAIL)
    return study.tell(trial, value, TrialState.PRUNED if value is None else TrialState.COMPLETE)


def _announce(trial: FrozenTrial, params: Params) -> None:
    place = f"trial {trial.number:{len(str(params.tuning.trials))}}"
    if trial.state == TrialState.FAIL:
        log.warning(f"{place} failed: {trial.user_attrs['error']}")
    elif trial.state == TrialState.PRUNED:
        log.info(f"{place}  pruned after round {trial.last_step}")
    else:
        log.info(f"{place}  val {params.train.select_metric} {trial.value:.3f}")
