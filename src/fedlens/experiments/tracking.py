"""MLflow, through its client alone, so that a user's own active run is left as it is."""

import hashlib
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, ViewType
from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import MlflowException

from fedlens.errors import Awaiting, StorageError
from fedlens.experiments.pyfunc import write_pyfunc
from fedlens.experiments.store import MLFLOW_ERRORS, TICKET_TAG, open_store, store_errors
from fedlens.experiments.workspace import Workspace, abandoned
from fedlens.models.bundle import Bundle
from fedlens.progress import log
from fedlens.storage.linked_files import link
from fedlens.storage.locations import file_of, sqlite_file
from fedlens.storage.moves import ARTIFACTS

_KEY_LENGTH, _VALUE_LENGTH = 250, 6000
_STUDY_TAG, _KEY_TAG = "fedlens.study", "fedlens.key"
PARENT_TAG, DESCRIPTION_TAG = "mlflow.parentRunId", "mlflow.note.content"
_SECONDS_BETWEEN_SENDS = 2
MOST_SITES_TRACKED = 50
"""With more clients, their own figures are in the run's files only."""


class Tracker:
    """Each call can be repeated, as a resumed run does, without leaving anything twice."""

    def __init__(self, client: MlflowClient, run: MlflowRun) -> None:
        self._client, self._run, self.run_id = client, run, run.info.run_id
        self._pending: list[Metric] = []
        self._sent_at = 0.0
        self.failed = False
        """Set this to end the run as failed without an error."""

    def log_params(self, params: Mapping[str, str]) -> None:
        # The name differs for every run, and would take an axis of the compare view.
        named = (key for key in params if key != "tracking.run_name")
        entries = [Param(_key(key), params[key][:_VALUE_LENGTH]) for key in named]
        new = [entry for entry in entries if entry.key not in self._run.data.params]
        self._client.log_batch(self.run_id, params=new)

    def log_metrics(
        self, metrics: Mapping[str, float], step: int, seconds: float, prefix: str = ""
    ) -> None:
        """Log metrics at one step.

        `seconds` count from the run's start. MLflow drops a point that it has already.
        """
        by_site = [key for key in metrics if key.startswith("site/")]
        too_many = len({key.rsplit("/", 2)[0] for key in by_site}) > MOST_SITES_TRACKED
        at = self._run.info.start_time + int(seconds * 1000)
        self._pending += [
            Metric(_key(prefix + key), float(value), at, step)
            for key, value in metrics.items()
            if not (too_many and "/site/" in f"/{key}")
        ]
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_SENDS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            self._client.log_batch(self.run_id, metrics=pending)
        self._sent_at = time.monotonic()

    def finish_with(self, metrics: Mapping[str, float]) -> None:
        """Replace the figures of a run that had ended, and mark it as finished."""
        self.log_metrics(metrics, 0, time.time() - self._run.info.start_time / 1000)
        self._client.set_terminated(self.run_id, "FINISHED")

    @property
    def name(self) -> str:
        return str(self._run.info.run_name)

    def set_tag(self, key: str, value: str) -> None:
        self._client.set_tag(self.run_id, _key(key), value[:_VALUE_LENGTH])

    def child_tags(self, key: str) -> dict[str, str]:
        return {PARENT_TAG: self.run_id, _STUDY_TAG: self.run_id, _KEY_TAG: key}

    def adopt(self, names: Mapping[str, str]) -> None:
        """Keep under this run those of its children that have these keys."""
        client, experiment = self._client, self._run.info.experiment_id
        _close_abandoned_runs(client, experiment)
        unclaimed = dict(names)
        for run in _tagged(client, experiment, _STUDY_TAG, self.run_id):  # The newest first.
            run_id, name = run.info.run_id, unclaimed.pop(run.data.tags[_KEY_TAG], None)
            is_child = PARENT_TAG in run.data.tags
            if name and not (is_child and run.info.run_name == name):
                client.set_tag(run_id, PARENT_TAG, self.run_id)
                client.update_run(run_id, name=name)
            elif is_child and not name:
                client.update_run(run_id, name=f"{run.info.run_name} (superseded)")
                client.delete_tag(run_id, PARENT_TAG)

    def log_file(self, path: Path, folder: str | None = None) -> None:
        with store_errors():
            self._client.log_artifact(self.run_id, str(path), folder)

    def log_model(self, bundle: Bundle, scratch: Path) -> str:
        """Log the bundle as a pyfunc model, and return a URI that `load_model` opens."""
        client, experiment = self._client, self._run.info.experiment_id
        earlier = client.search_logged_models([experiment], f"source_run_id = '{self.run_id}'")
        model = (
            earlier[0] if earlier else client.create_logged_model(experiment, "model", self.run_id)
        )
        write_pyfunc(scratch, self.run_id, model.model_id)
        client.log_model_artifacts(model.model_id, str(scratch))
        local = file_of(model.artifact_location) if sqlite_file() else None
        for file in bundle.folder.iterdir():
            is_shared = file in bundle.frozen_files
            if not (local and is_shared and link(file, local / "bundle" / file.name)):
                client.log_model_artifact(model.model_id, str(file), "bundle")
        client.finalize_logged_model(model.model_id, "READY")
        if not (self._run.outputs and self._run.outputs.model_outputs):
            client.log_outputs(self.run_id, [LoggedModelOutput(model.model_id, step=0)])
        return model.artifact_location if sqlite_file() else model.model_uri


@contextmanager
def tracked_run(
    workspace: Workspace, experiment: str, name: str, tags: Mapping[str, str]
) -> Iterator[Tracker]:
    """Yield the workspace's MLflow run, new or reopened, which is closed however the block ends."""
    with open_store() as client:
        experiment_id = _experiment_id(client, experiment)
        _close_abandoned_runs(client, experiment_id)
        ticket = workspace.ticket
        tagged = _tagged(client, experiment_id, TICKET_TAG, ticket, ViewType.ALL) if ticket else []
        if tagged:
            # To ask again for a run or study that was deleted in MLflow is to want it back.
            if tagged[0].info.lifecycle_stage != "active":
                client.restore_run(tagged[0].info.run_id)
            run = client.get_run(tagged[0].info.run_id)
            client.update_run(run.info.run_id, "RUNNING")
        else:
            tags = {**tags, TICKET_TAG: workspace.new_ticket()}
            run = client.create_run(experiment_id, tags=tags, run_name=name)
    tracker = Tracker(client, run)
    try:
        # Not OSError: one from the user's own code in the block is no fault of the store's.
        with store_errors(MLFLOW_ERRORS):
            yield tracker
            tracker.flush()
            client.set_terminated(tracker.run_id, "FAILED" if tracker.failed else "FINISHED")
    except BaseException as error:
        # With a full disk this fails too. The first error is the one to show.
        with suppress(StorageError), store_errors():
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            client.set_terminated(
                tracker.run_id, "SCHEDULED" if isinstance(error, Awaiting) else status
            )
            tracker.flush()
            _close_abandoned_runs(client, experiment_id)  # Those of a study's workers.
        raise


@contextmanager
def reopened(run_id: str) -> Iterator[Tracker]:
    """Reopen a run that has ended, to add to it."""
    with open_store() as client:
        tracker = Tracker(client, client.get_run(run_id))
    with store_errors():
        yield tracker
        tracker.flush()


def is_tracked(run_id: str, or_deleted: bool = False) -> bool:
    """Return whether this MLflow store has the run. It may be another machine's, or deleted."""
    with open_store() as client:
        try:
            return client.get_run(run_id).info.lifecycle_stage == "active" or or_deleted
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    return False


def update_logged_bundle(run_id: str, files: list[Path]) -> None:
    """Replace files in the run's logged model, so that MLflow's copy predicts as ours does."""
    if not is_tracked(run_id, or_deleted=True):
        log.warning(f"Run {run_id} is not in this MLflow store, so only its folder is updated.")
        return
    with open_store() as client:
        outputs = client.get_run(run_id).outputs
        for output in outputs.model_outputs if outputs else ():
            for file in files:
                client.log_model_artifact(output.model_id, str(file), "bundle")


def _close_abandoned_runs(client: MlflowClient, experiment_id: str) -> None:
    """Close the runs of processes that were killed, and could not close their own."""
    running = client.search_runs([experiment_id], "attributes.status = 'RUNNING'")
    by_ticket = {run.data.tags.get(TICKET_TAG, ""): run.info.run_id for run in running}
    for ticket in abandoned(by_ticket) if by_ticket else ():
        if client.get_run(by_ticket[ticket]).info.status == "RUNNING":
            client.set_terminated(by_ticket[ticket], "KILLED")


def _tagged(
    client: MlflowClient,
    experiment_id: str,
    tag: str,
    value: str,
    among: int = ViewType.ACTIVE_ONLY,
) -> list[MlflowRun]:
    return client.search_runs([experiment_id], f"tags.`{tag}` = '{value}'", among, 50_000)


def _experiment_id(client: MlflowClient, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        file = sqlite_file()
        location = (file.parent / ARTIFACTS).as_uri() if file else None
        # Without this tag, MLflow's interface opens on its pages for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return client.create_experiment(name, location, tags)
        except MlflowException:  # On a server, another first run may have been quicker.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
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
