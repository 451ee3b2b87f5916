"""Opening the MLflow store, and its failures in the user's terms."""

import logging
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from sqlalchemy.exc import SQLAlchemyError

from fedlens.errors import StorageError, first_line
from fedlens.storage.files import remove, staged
from fedlens.storage.locations import file_of, sqlite_file, sqlite_uri, tracking_uri
from fedlens.storage.moves import ARTIFACTS, repoint_store

TICKET_TAG = "fedlens.ticket"
MLFLOW_ERRORS = (MlflowException, SQLAlchemyError)
_ANY_ERROR = (*MLFLOW_ERRORS, sqlite3.Error, OSError)


@contextmanager
def open_store() -> Iterator[MlflowClient]:
    """Yield a client, and for SQLite a lock: processes that create one store at once would race."""
    file = sqlite_file()
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
    with store_errors():
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.parent / ".fedlens.lock") if file else nullcontext():
            if file and not file.exists():
                _create(file)
            repoint_store()
            # MLflow remembers each id's folder, and a project's copy has its original's ids.
            _artifact_repos_cache.clear()
            yield MlflowClient(tracking_uri())


def _create(file: Path) -> None:
    """Aside: MLflow can never open a store whose creation was cut short."""
    with tempfile.TemporaryDirectory() as folder, staged(file) as scratch:
        new = Path(folder) / "mlflow.db"
        store = SqlAlchemyStore(sqlite_uri(new), (file.parent / ARTIFACTS).as_uri())
        store.engine.dispose()  # Windows deletes no file that is open.
        with closing(sqlite3.connect(new)) as source, closing(sqlite3.connect(scratch)) as target:
            source.backup(target)


@contextmanager
def store_errors(kinds: tuple[type[Exception], ...] = _ANY_ERROR) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise StorageError(
            f"The MLflow store cannot be used: {_cause_and_remedy(error)} Then run the same "
            "command: what has finished is kept."
        ) from error


def _cause_and_remedy(error: Exception) -> str:
    if "Invalid Host header" in str(error):
        host = urlsplit(tracking_uri()).netloc.rpartition("@")[2]
        return f"its server refuses the name {host}. Start it with --allowed-hosts {host}."
    if "Max retries exceeded" in str(error):
        return "its server does not answer. Start it, or correct MLFLOW_TRACKING_URI."
    return (
        f"{first_line(error, 300)}. Check that mlruns/ has space and can be written, or what "
        "MLFLOW_TRACKING_URI names."
    )


def delete_runs(run_ids: Sequence[str], tickets: Sequence[str]) -> None:
    """Delete these runs and those with these tickets, with their models and files.

    MLflow's own deletion keeps every file, so what it has deleted counts too. A server keeps its
    own files.
    """
    with open_store() as client:
        queries = [f"attributes.run_id = '{run_id}'" for run_id in run_ids]
        queries += [f"tags.`{TICKET_TAG}` = '{ticket}'" for ticket in tickets]
        runs = [
            (client.get_run(run.info.run_id), experiment.artifact_location)
            for experiment in client.search_experiments(ViewType.ALL)
            for query in queries
            for run in client.search_runs([experiment.experiment_id], query, ViewType.ALL)
        ]
        _require_unregistered(client, [run for run, _ in runs])
        for run, location in runs:
            _delete_run(client, client.get_run(run.info.run_id), location)


def _require_unregistered(client: MlflowClient, runs: Sequence[Run]) -> None:
    """Refuse to delete what a registered model consists of. The registry keeps no copy."""
    for version, run in product(client.search_model_versions(), runs):
        if any(
            one in f"{version.run_id} {version.source}" for one in (run.info.run_id, *_models(run))
        ):
            raise StorageError(
                f"Run {run.info.run_id[:8]} is version {version.version} of the registered model "
                f"'{version.name}', so nothing was deleted. Keep that run, or delete that version "
                "in MLflow first."
            )


def _models(run: Run) -> list[str]:
    return [output.model_id for output in run.outputs.model_outputs] if run.outputs else []


def _delete_run(client: MlflowClient, run: Run, location: str) -> None:
    run_id = run.info.run_id
    of_run = f"source_run_id = '{run_id}'"
    listed = [one.model_id for one in client.search_logged_models([run.info.experiment_id], of_run)]
    if sqlite_file() and (folder := file_of(location)):
        for place in (run_id, *(f"models/{model_id}" for model_id in {*listed, *_models(run)})):
            remove(folder / place)
    for model_id in listed:
        client.delete_logged_model(model_id)
    if run.info.lifecycle_stage == "active":
        client.delete_run(run_id)
