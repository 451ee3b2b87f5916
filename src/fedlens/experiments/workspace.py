"""A run's folder until it finishes: `runs/unfinished/<key>/`. The same inputs find it again."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from filelock import FileLock, Timeout

from fedlens.data.images.masks import masks_digest
from fedlens.errors import StorageError
from fedlens.experiments.redaction import shareable_params
from fedlens.params import Params
from fedlens.params.base import drop_idle_additions
from fedlens.plugins import code_digest
from fedlens.progress import log
from fedlens.storage.files import (
    file_digest,
    read_entry,
    remove,
    signature,
    write_document,
    writing,
)
from fedlens.storage.locations import runs_folder
from fedlens.storage.run_index import BASELINES

if TYPE_CHECKING:
    from fedlens.data.cohort import Cohort

FORMAT_VERSION = 1
CHECKPOINT, SITES, LAST_GOOD_MODEL = "checkpoint.safetensors", "sites", "model"
_TICKET = "ticket.json"
# Not the package's version: an upgrade must find finished studies and checkpoints again.
_KEY_VERSION = "0.1.0"
_COMMAND = "FEDLENS_COMMAND"


def run_key(params: Params, cohort: "Cohort") -> str:
    """Stands for all that a run's results depend on: params, data and the user's own code."""
    data = [cohort.fingerprint, cohort.classes, cohort.manifest["group"].tolist()]
    return key_for(params, [*data, *masks_that_count(params, cohort.manifest)])


def masks_that_count(params: Params, manifest: pd.DataFrame) -> list[str]:
    """Return a digest of the training masks, if the run can depend on them."""
    can_fit = "lesion" in params.model.features or params.train.strategy == "auto"
    return [masks_digest(manifest[manifest["split"] == "train"])] if can_fit else []


def key_for(params: Params, data: object) -> str:
    drop_idle_additions(params, tree := shareable_params(params))
    del tree["tracking"], tree["deployment"], tree["export"]
    tree["runtime"] = params.runtime.precision
    paths = filter(Path.exists, params.weights_paths)
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    return signature(
        tree,
        data,
        [file_digest(file) for file in files if file.is_file()],
        [_KEY_VERSION, *(code_digest(c, c == params.train.method) for c in params.own_classes)],
    )


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @property
    def ticket(self) -> str | None:
        """A tag that finds the MLflow run. It is stored first, so that no run is ever unknown."""
        path = self.folder / _TICKET
        return read_entry(path, FORMAT_VERSION, "ticket", str) if path.exists() else None

    def new_ticket(self) -> str:
        ticket = uuid.uuid4().hex
        with writing(self.folder):
            write_document(self.folder / _TICKET, FORMAT_VERSION, {"ticket": ticket})
        return ticket

    def finish(self) -> None:
        """Remove the workspace, or within a command all but its ticket.

        Within a command, the ticket stays until that ends: run again, it finds this run.
        """
        if command := os.environ.get(_COMMAND):
            with writing(self.folder):
                (self.folder / f"{command}.command").touch()
                for name in (CHECKPOINT, BASELINES):
                    (self.folder / name).unlink(missing_ok=True)
                for name in (SITES, LAST_GOOD_MODEL):
                    shutil.rmtree(self.folder / name, ignore_errors=True)
        else:
            self.remove()

    def remove(self) -> None:
        # Renamed first: half a folder must not look like a run to go on with.
        discarded = self.folder.with_name(f".{uuid.uuid4().hex}.discarded")
        with contextlib.suppress(FileNotFoundError):
            self.folder.rename(discarded)
        for folder in self.folder.parent.glob(".*.discarded"):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def locked(folder: Path, what: str) -> Iterator[None]:
    """Keep other processes out of a folder. The system frees the lock if this one dies."""
    lock = lock_of(folder)
    with writing(folder.parent):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.warning(f"Another process is at work on the same {what}. Waiting for it.")
            lock.acquire()
    try:
        for leftover in list(folder.glob("**/.*.partial")):
            remove(leftover)
        yield
    finally:
        lock.release()


@contextmanager
def open_workspace(key: str) -> Iterator[Workspace]:
    folder = unfinished_folder() / key
    with locked(folder, "run"):
        yield Workspace(folder)


@contextmanager
def one_command() -> Iterator[None]:
    """Runs that finish in the block, or in a process that it starts, count as one piece of work."""
    os.environ[_COMMAND] = command = uuid.uuid4().hex
    try:
        yield
    finally:
        del os.environ[_COMMAND]
    for mark in list(unfinished_folder().glob(f"[!.]*/{command}.command")):
        with locked(mark.parent, "run"):
            if mark.exists():
                Workspace(mark.parent).remove()


def abandoned(tickets: Container[str]) -> Iterator[str]:
    """Yield those whose run or study no process is at work on.

    Each is locked while it is looked at.
    """
    for path in runs_folder().glob(f"*/*/{_TICKET}"):
        with contextlib.suppress(Timeout, StorageError):
            if (ticket := Workspace(path.parent).ticket) and ticket in tickets:
                with lock_of(path.parent).acquire(blocking=False):
                    yield ticket


def unfinished_folder() -> Path:
    return runs_folder() / "unfinished"


def lock_of(folder: Path) -> FileLock:
    return FileLock(folder.parent / ".locks" / folder.name)
