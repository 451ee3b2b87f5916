"""MLflow, through its client alone, so that a user's own active run is left as it is."""

import hashlib
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param
from mlflow.exceptions import MlflowException

from fedlens.errors import StorageError
from fedlens.experiments.pyfunc import write_pyfunc
from fedlens.params.schema import Tracking
from fedlens.storage.locations import tracking_uri

_KEY_LENGTH, _VALUE_LENGTH = 250, 6000


@contextmanager
def open_store() -> Iterator[MlflowClient]:
    """A client, and for SQLite a lock: processes that create one store at once would race."""
    folder = _sqlite_folder()
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".fedlens.lock") if folder else nullcontext():
            yield MlflowClient(tracking_uri())
    except (MlflowException, OSError) as error:
        raise StorageError(
            f"The MLflow store cannot be used: {str(error)[:300]}. Check that mlruns/ can be "
            "written, or what MLFLOW_TRACKING_URI names."
        ) from error


def _sqlite_folder() -> Path | None:
    uri = tracking_uri()
    if not uri.startswith("sqlite:///"):
        return None
    return Path(uri.removeprefix("sqlite:///")).absolute().parent


class Tracker:
    def __init__(self, client: MlflowClient, experiment_id: str, run_id: str) -> None:
        self._client, self._experiment_id, self.run_id = client, experiment_id, run_id

    def log_params(self, params: Mapping[str, str]) -> None:
        entries = [Param(_key(key), value[:_VALUE_LENGTH]) for key, value in params.items()]
        self._client.log_batch(self.run_id, params=entries)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        entries = [Metric(_key(key), float(value), now, step) for key, value in metrics.items()]
        self._client.log_batch(self.run_id, metrics=entries)

    def log_file(self, path: Path, folder: str | None = None) -> None:
        self._client.log_artifact(self.run_id, str(path), folder)

    def log_model(self, bundle: Path, scratch: Path) -> str:
        """Log the bundle as a pyfunc model, and return a URI that `load_model` opens."""
        model = self._client.create_logged_model(self._experiment_id, "model", self.run_id)
        write_pyfunc(scratch, self.run_id, model.model_id)
        self._client.log_model_artifacts(model.model_id, str(scratch))
        self._client.log_model_artifacts(model.model_id, str(bundle), "bundle")
        self._client.finalize_logged_model(model.model_id, "READY")
        self._client.log_outputs(self.run_id, [LoggedModelOutput(model.model_id, step=0)])
        return model.artifact_location if _sqlite_folder() else model.model_uri


@contextmanager
def tracked_run(settings: Tracking, name: str, tags: Mapping[str, str]) -> Iterator[Tracker]:
    """An MLflow run that is closed however the block ends."""
    with open_store() as client:
        experiment_id = _experiment_id(client, settings.experiment)
        run_id = client.create_run(experiment_id, tags=dict(tags), run_name=name).info.run_id
    status = "FAILED"
    try:
        yield Tracker(client, experiment_id, run_id)
        status = "FINISHED"
    except (KeyboardInterrupt, SystemExit):
        status = "KILLED"
        raise
    finally:
        client.set_terminated(run_id, status)


def _experiment_id(client: MlflowClient, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        folder = _sqlite_folder()
        location = (folder / "artifacts").as_uri() if folder else None
        # Without this tag, MLflow's interface opens on its pages for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return client.create_experiment(name, location, tags)
    if experiment.lifecycle_stage != "active":
        raise StorageError(
            f"The MLflow experiment '{name}' was deleted. Restore it with `mlflow experiments "
            "restore`, or set tracking.experiment to another name."
        )
    return experiment.experiment_id


def _key(key: str) -> str:
    """Site names are the user's text; MLflow takes few characters, and treats keys as paths."""
    safe = re.sub(r"[^\w\-. /]|(?<![^/])[./]|/$", "_", key)
    if safe == key and len(key) <= _KEY_LENGTH:
        return key
    return f"{safe[: _KEY_LENGTH - 9]}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
