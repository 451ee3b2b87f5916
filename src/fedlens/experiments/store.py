"""Opening the MLflow store, and its failures in the user's terms."""

import logging
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from sqlalchemy.exc import SQLAlchemyError

from fedlens.errors import StorageError, first_line
from fedlens.storage.files import staged
from fedlens.storage.locations import sqlite_file, sqlite_uri, tracking_uri
from fedlens.storage.moves import repoint_store

MLFLOW_ERRORS = (MlflowException, SQLAlchemyError)
_ANY_ERROR = (*MLFLOW_ERRORS, sqlite3.Error, OSError)


@contextmanager
def open_store() -> Iterator[MlflowClient]:
    """A client, and for SQLite a lock: processes that create one store at once would race."""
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
        MlflowClient(sqlite_uri(new)).search_experiments()
        with closing(sqlite3.connect(new)) as source, closing(sqlite3.connect(scratch)) as target:
            source.backup(target)


@contextmanager
def store_errors(kinds: tuple[type[Exception], ...] = _ANY_ERROR) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise StorageError(
            f"The MLflow store cannot be used: {first_line(error, 300)}. Check "
            "that mlruns/ has space and can be written, or what MLFLOW_TRACKING_URI names. Then "
            "run the same command: what has finished is kept."
        ) from error
