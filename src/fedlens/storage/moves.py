"""A project that was copied, renamed or moved: what it stored has the paths of its former places.

Stored paths are read as relative to the place where they were written. MLflow's store is rewritten,
since MLflow reads it too.
"""

import json
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.errors import StorageError
from fedlens.params.base import map_paths
from fedlens.storage.columns import IMAGES
from fedlens.storage.files import archive_of, read_entry, write_document, writing
from fedlens.storage.locations import file_of, runs_folder, sqlite_file

FORMAT_VERSION = 1
ARTIFACTS = "artifacts"
"""The folder beside an SQLite store."""
_PLACES = "places.json"
_LOCATIONS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


@dataclass(frozen=True)
class Moves:
    """From a stored path to where that file is now."""

    former: list[Path]

    @classmethod
    def of_project(cls) -> "Moves":
        # Projects of 0.1.0 noted no place, but their own store tells.
        store, here = sqlite_file(), Path.cwd()
        is_ours = store and store.parent.parent == here
        places = [*_noted_places(), *(old.parent for old in _former_stores() if is_ours)]
        return cls([place for place in dict.fromkeys(places) if place != here][::-1])

    def path(self, stored: str) -> str:
        """Return where a stored path's file is now.

        A copy uses its own files. Data that lay beside the project may have moved with it.
        """
        for place in self.former if (path := Path(stored)).is_absolute() else ():
            if path.anchor.lower() != place.anchor.lower():  # No relative path joins two drives.
                continue
            moved = os.path.normpath(Path.cwd() / os.path.relpath(path, place))
            if _exists(Path(moved)) and (path.is_relative_to(place) or not _exists(path)):
                return moved
        return stored

    def uri(self, stored: str) -> str:
        return Path(self.path(str(file))).as_uri() if (file := file_of(stored)) else stored

    def tree(self, stored: Any) -> Any:
        return map_paths(stored, self.path)

    def table(self, rows: pd.DataFrame) -> pd.DataFrame:
        if not (self.former and "path" in rows):
            return rows
        masks = rows["masks"].map(lambda cell: "|".join(map(self.path, cell.split("|"))), "ignore")
        if IMAGES in rows:
            rows = rows.assign(**{IMAGES: rows[IMAGES].map(self._images, "ignore").astype("str")})
        return rows.assign(path=rows["path"].map(self.path), masks=masks.astype("str"))

    def _images(self, listing: str) -> str:
        return json.dumps([[self.path(path), *rest] for path, *rest in json.loads(listing)])


def _exists(path: Path) -> bool:
    return path.exists() or bool(archive_of(path))


def within_project(tree: Any) -> Any:
    """Params whose paths inside the project are relative to it, so that they move with it."""

    def relative(text: str) -> str:
        is_inside = Path(text).is_relative_to(Path.cwd())
        return f"./{Path(text).relative_to(Path.cwd()).as_posix()}" if is_inside else text

    return map_paths(tree, relative)


def note_place() -> None:
    """Record where the project is, before anything with paths in it is stored."""
    places = [*Moves.of_project().former[::-1], Path.cwd()]
    if places != _noted_places():
        with writing(runs_folder()):
            write_document(runs_folder() / _PLACES, FORMAT_VERSION, {"places": [*map(str, places)]})


def repoint_store() -> None:
    """Have an SQLite store that has moved read and write the artifacts that lie beside it."""
    if not ((store := sqlite_file()) and (former := _former_stores())):
        return
    if store.parent.parent == Path.cwd():
        note_place()  # The store is about to forget it.
    changes = [
        (f"{spelling(old)}/", f"{spelling(store.parent)}/")
        for old in former
        for spelling in (Path.as_uri, Path.as_posix)
    ]
    try:
        with closing(sqlite3.connect(store, timeout=60)) as database, database:
            for table, column in _LOCATIONS.items():
                database.executemany(
                    f"UPDATE {table} SET {column} = ?2 || substr({column}, length(?1) + 1) "
                    f"WHERE instr({column}, ?1) = 1",
                    changes,
                )
    except sqlite3.Error as error:
        raise StorageError(
            f"{store} was moved here from {former[0]}, and cannot be told so ({error}). Make it "
            "writable, and run the same command."
        ) from error


def _noted_places() -> list[Path]:
    file = runs_folder() / _PLACES
    return [*map(Path, read_entry(file, FORMAT_VERSION, "places", list))] if file.exists() else []


def _former_stores() -> list[Path]:
    """List the folders that the store lay in when its experiments were made, if it has moved."""
    if not ((store := sqlite_file()) and store.exists()):
        return []
    query = (
        "SELECT artifact_location, run_uuid FROM experiments JOIN runs USING (experiment_id) "
        "WHERE artifact_location != ?"
    )
    try:
        with closing(sqlite3.connect(store, timeout=60)) as database:
            rows = database.execute(query, [(store.parent / ARTIFACTS).as_uri()]).fetchall()
    except sqlite3.Error:  # Whoever uses the store says what is wrong with it.
        return []
    # An experiment that its user has given a place of its own keeps it.
    stores = (
        folder.parent
        for location, run_id in rows
        if (folder := file_of(location))
        and folder.name == ARTIFACTS
        and (
            folder.parent.name == store.parent.name or (store.parent / ARTIFACTS / run_id).exists()
        )
    )
    return list(dict.fromkeys(stores))
