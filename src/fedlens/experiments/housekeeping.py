"""Deleting runs and studies, and freeing the space that no finished run needs."""

import uuid
from collections.abc import Iterator, Sequence, Set
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import Timeout

from fedlens.errors import StorageError
from fedlens.experiments.workspace import Workspace, lock_of, unfinished_folder
from fedlens.storage.files import remove, writing
from fedlens.storage.locations import cache_folder, runs_folder, weights_folder
from fedlens.storage.run_index import (
    SUMMARY,
    StoredRun,
    StoredStudy,
    parts_in,
    size_of,
    stored_runs,
    stored_studies,
)

_CACHE_FOLDERS = ("arrays-v1", "files-v1")


class Removable(NamedTuple):
    what: str
    paths: list[Path]

    @property
    def size(self) -> int:
        return size_of(self.paths)


def folders_of(chosen: Sequence[StoredRun | StoredStudy], kept: Set[Path]) -> list[Path]:
    """Theirs and their parts', but for a part that something else also has."""
    ours = {one.folder for one in chosen}
    every: list[StoredRun | StoredStudy] = [*stored_runs(), *stored_studies()]
    parts = {part for one in chosen for part in one.parts}
    parts |= {part for one in every if one.folder in parts for part in one.parts}
    needed = {part for one in every if one.folder not in ours | parts for part in one.parts}
    return sorted(ours | (parts - needed - kept))


def needed_by(chosen: Sequence[StoredRun | StoredStudy]) -> set[Path]:
    """Return their folders, and those of the runs that they went on from."""
    known = {run.id: run for run in stored_runs()}
    waiting, needed = list(chosen), set()
    while waiting:
        needed |= {(one := waiting.pop()).folder, *one.parts}
        if isinstance(one, StoredRun) and one.start_from in known:
            waiting.append(known[one.start_from])
    return needed


def require_no_dependents(folders: Sequence[Path]) -> None:
    """Refuse to delete a run that another goes on from.

    A continued run's baselines, privacy ledger and params lead back to the earlier one.
    """
    names = {folder.name for folder in folders}
    for run in stored_runs():
        if run.start_from in names and run.id not in names:
            raise StorageError(
                f"Run {run.id[:8]} went on from {run.start_from[:8]}, and needs it. Delete both, "
                "or neither."
            )


def removable(unfinished: bool) -> Iterator[Removable]:
    """Yield what can be made again. Unfinished runs can go on, so they count only if asked for."""
    cache = [cache_folder() / name for name in _CACHE_FOLDERS]
    yield Removable(f"The cache in {cache_folder()}, which all your projects share", cache)
    notebooks = runs_folder().glob("notebooks/*-*-*-*.ipynb")
    # The third part of each name is the process that runs it.
    running = set(map(str, psutil.pids()))
    ended = [path for path in notebooks if path.name.split("-")[2] not in running]
    yield Removable("Executed notebooks of no single run", ended)
    yield Removable("What an interrupted deletion left", _leftovers())
    if unfinished:
        folders = [folder for folder in unfinished_folder().glob("[!.]*") if not _is_busy(folder)]
        folds = [part for folder in folders for part in parts_in(folder)]
        what = f"{len(folders)} unfinished run(s), which could not then go on"
        yield Removable(what, folders + folds)


def delete(folders: Sequence[Path]) -> None:
    """Delete these here and in MLflow, in an order that lets a killed deletion be repeated.

    MLflow comes first, and each run's parts before the run, which is all that lists them.
    """
    if busy := [folder.name for folder in folders if _is_busy(folder)]:
        raise StorageError(f"A process is at work on {busy[0]}. Delete it when that has ended.")
    _delete_from_mlflow(folders)
    for folder in filter(Path.exists, _parts_first(folders)):
        with writing(folder.parent):
            # Renamed first: half a folder must not look like a run.
            remove(folder.rename(folder.with_name(f".{uuid.uuid4().hex}.discarded")))
    for leftover in _leftovers():
        remove(leftover)
    for file in weights_folder().glob("frozen-*"):
        if file.stat().st_nlink == 1:
            file.unlink()


def _parts_first(folders: Sequence[Path]) -> list[Path]:
    of_studies = {study.folder: study.parts for study in stored_studies()}
    parts = {folder: of_studies.get(folder) or parts_in(folder) for folder in folders}
    return [folder for folder in TopologicalSorter(parts).static_order() if folder in parts]


def _leftovers() -> list[Path]:
    places = (runs_folder(), runs_folder() / "studies", unfinished_folder())
    return [path for place in places for path in place.glob(".*.discarded")]


def _delete_from_mlflow(folders: Sequence[Path]) -> None:
    ids = [folder.name for folder in folders if (folder / SUMMARY).exists()]
    tickets = [ticket for folder in folders if (ticket := Workspace(folder).ticket)]
    if ids or tickets:
        from fedlens.experiments.store import delete_runs  # MLflow is slow to import.

        delete_runs(ids, tickets)


def _is_busy(folder: Path) -> bool:
    if not folder.is_relative_to(runs_folder()):
        return False
    try:
        with lock_of(folder).acquire(blocking=False):
            return False
    except Timeout:
        return True
