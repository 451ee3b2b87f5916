"""A project's finished runs and studies, read from their summaries alone, without PyTorch."""

import os
import re
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedlens.errors import StorageError, listed
from fedlens.params.target import DEFAULT_METRICS
from fedlens.plugins import is_plugin
from fedlens.progress import log
from fedlens.storage import migrations
from fedlens.storage.files import read_document, reading
from fedlens.storage.locations import runs_folder, sqlite_file

FORMAT_VERSION = 1
SUMMARY, HISTORY, BASELINES, PARAMS = "run.json", "history.parquet", "baselines.json", "params.yaml"
RUN_ID = re.compile(r"[0-9a-f]{32}")
NEWEST = "newest"


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    name: str
    finished: datetime
    auxiliary: bool
    params: dict[str, Any]
    metrics: dict[str, float | None]
    fingerprint: str

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def start_from(self) -> str:
        return self.params["train"].get("start_from") or ""

    @property
    def metric(self) -> str:
        """Its `evaluate.metric` if that is built in, or else the usual one of its target."""
        chosen = self.params.get("evaluate", {}).get("metric")
        kind = self.params["data"].get("target", {}).get("kind", "classes")
        return chosen if chosen and not is_plugin(chosen) else DEFAULT_METRICS.get(kind, "auc")

    @property
    def parts(self) -> list[Path]:
        """The folders of its baselines and other folds."""
        return parts_in(self.folder)


@dataclass(frozen=True)
class StoredStudy:
    folder: Path
    parts: list[Path]
    """The folders of its finished runs."""

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def name(self) -> str:
        return self.id.rpartition("-")[0]


def parts_in(folder: Path) -> list[Path]:
    """Return the baselines and other folds that a finished or unfinished run's folder records."""
    with suppress(StorageError):
        ids = read_document(folder / BASELINES, FORMAT_VERSION).get("runs", {}).values()
        return [part for part in _folders(ids) if part != folder]
    return []


def stored_runs() -> list[StoredRun]:
    """List the stored runs, from the one that finished last."""
    runs = []
    for folder in filter(lambda path: RUN_ID.fullmatch(path.name), runs_folder().glob("*")):
        try:
            runs.append(_read(folder))
        except StorageError as error:
            log.warning(f"Passing over {folder.name}: {error}")
    return sorted(runs, key=lambda run: run.finished, reverse=True)


def stored_studies() -> list[StoredStudy]:
    studies = []
    for folder in sorted(runs_folder().glob("studies/[!.]*")):
        ids = []
        for cell in folder.glob("cells/*.json"):
            with suppress(StorageError):  # The study itself says which is damaged.
                ids.append(read_document(cell, FORMAT_VERSION).get("run_id"))
        studies.append(StoredStudy(folder, _folders(ids)))
    return studies


def resolve_run(text: str) -> str:
    """Return a run's id, from the start of it, the run's name, or `newest`."""
    if RUN_ID.fullmatch(text):
        return text
    return find(text, stored_runs()).id


def find(text: str, known: Iterable[StoredRun | StoredStudy]) -> StoredRun | StoredStudy:
    known = list(known)
    asked_for = [one for one in known if isinstance(one, StoredRun) and not one.auxiliary]
    named = [
        one for one in known if text in (one.id, one.name.removesuffix(" (synthetic)"), one.name)
    ]
    matches = named or (asked_for[:1] if text == NEWEST else [])
    matches = matches or [one for one in known if text and one.id.startswith(text)]
    if len(matches) > 1:
        raise StorageError(
            f"'{text}' fits {len(matches)} runs or studies: "
            f"{listed([one.id[:24] for one in matches])}. Give more of the id."
        )
    if not matches:
        raise StorageError(
            f"'{text}' is not a run id or name in {runs_folder()}. `fedlens runs` lists them."
        )
    return matches[0]


def size_of(folders: Iterable[Path]) -> int:
    """Return the size in bytes, without the frozen weights that runs share."""
    total = 0
    for folder in folders:
        total += folder.lstat().st_size if folder.is_file() else 0
        for place, _, names in os.walk(folder):
            for name in (name for name in names if not name.startswith("frozen-")):
                with suppress(OSError):
                    total += Path(place, name).lstat().st_size
    return total


def _folders(ids: Iterable[object]) -> list[Path]:
    folders = (runs_folder() / one for one in dict.fromkeys(map(str, ids)) if RUN_ID.fullmatch(one))
    return list(filter(Path.is_dir, folders))


def _read(folder: Path) -> StoredRun:
    content = migrations.run_summary(read_document(folder / SUMMARY, FORMAT_VERSION))
    with reading(folder / SUMMARY):
        params, finished = content["params"], content["finished"]
        usual = f"{params['train']['strategy']} {params['model']['backbone']}"
        return StoredRun(
            folder,
            str(content["name"] or params["tracking"]["run_name"] or usual),
            datetime.fromisoformat(finished) if finished else _finished_long_ago(folder),
            bool(content["auxiliary"]),
            params,
            {key: None if v is None else float(v) for key, v in content["metrics"].items()},
            content["fingerprint"],
        )


def _finished_long_ago(folder: Path) -> datetime:
    """Return when a run of the first release finished.

    The first release noted that in MLflow only. A copy of the folder has a new time.
    """
    if (store := sqlite_file()) and store.exists():
        query, address = "SELECT end_time FROM runs WHERE run_uuid = ?", f"{store.as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
            if (row := database.execute(query, [folder.name]).fetchone()) and row[0]:
                return datetime.fromtimestamp(row[0] / 1000, UTC)
    return datetime.fromtimestamp((folder / HISTORY).stat().st_mtime, UTC)
