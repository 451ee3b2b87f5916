"""A study's folder, `runs/studies/<name>-<key>/`: what has finished, and the tables and figures."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedlens.errors import StorageError
from fedlens.experiments.run import load_run
from fedlens.experiments.workspace import Workspace
from fedlens.storage.files import read_document, signature, write_document, writing
from fedlens.storage.locations import runs_folder
from fedlens.storage.run_index import SUMMARY

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StudyFolder(Workspace):
    @classmethod
    def of(cls, name: str, *identity: object) -> "StudyFolder":
        stem = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "study"
        return cls(runs_folder() / "studies" / f"{stem}-{signature(name, *identity)[:8]}")

    def or_earlier(self, runs: Mapping[str, str], experiment: str) -> "StudyFolder":
        """Return this folder, or the same study's from before its data moved.

        `runs` has the name of each key. A key depends on the images, and not on where they lie.
        """
        stem = self.folder.name.rpartition("-")[0]
        others = [] if self.folder.exists() else self.folder.parent.glob(f"{stem}-{'?' * 8}")
        for other in map(StudyFolder, sorted(others)):
            for key, name in runs.items():
                if run_id := other.finished(key):
                    tracking = load_run(run_id).params.tracking
                    if (tracking.run_name, tracking.experiment) == (name, experiment):
                        return other
        return self

    def record(self, key: str, **content: Any) -> None:
        """Record how the run with this key ended: its `run_id`, or its `error`."""
        with writing(self.folder):
            write_document(self._file(key), FORMAT_VERSION, {"ticket": self.ticket, **content})

    def finished(self, key: str) -> str | None:
        """Return a key's run id, unless the run was deleted or its MLflow store is gone."""
        record = self._read(key)
        run_id = record.get("run_id")
        is_there = run_id and (runs_folder() / run_id / SUMMARY).exists()
        return run_id if is_there and record["ticket"] == self.ticket else None

    def error(self, key: str) -> str | None:
        return self._read(key).get("error")

    def _read(self, key: str) -> dict[str, Any]:
        path = self._file(key)
        try:
            return read_document(path, FORMAT_VERSION) if path.exists() else {}
        except StorageError as error:
            raise StorageError(f"{error} Or delete it, and that run is made again.") from error

    def _file(self, key: str) -> Path:
        return self.folder / "cells" / f"{key}.json"
