"""Where a search's trials are kept: a file in its folder, or a database that the user names."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.study import StudyDirection
from sqlalchemy.exc import SQLAlchemyError

from fedlens.errors import StorageError
from fedlens.params import Params
from fedlens.storage.files import staged, writing
from fedlens.studies.folder import StudyFolder

STORAGE = "optuna.db"
SHARED_STORAGE = "FEDLENS_OPTUNA_STORAGE"
_FAILURES = (SQLAlchemyError, optuna.exceptions.StorageInternalError)


@contextmanager
def stored_study(folder: StudyFolder, params: Params) -> Iterator[optuna.Study]:
    verbosity, url = optuna.logging.get_verbosity(), os.environ.get(SHARED_STORAGE)
    optuna.logging.set_verbosity(logging.ERROR)
    minimises = params.train.select_metric == "loss"
    direction = StudyDirection.MINIMIZE if minimises else StudyDirection.MAXIMIZE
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
