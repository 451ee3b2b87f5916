"""What a layout is given, and what it returns."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedlens.data.images import IMAGE_SUFFIXES
from fedlens.errors import DataError

_LITTER = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})


@dataclass(frozen=True)
class Sample:
    path: Path
    label: str
    patient: str | None = None
    masks: tuple[Path, ...] = ()


class Folder:
    """A source's files, listed once, in order, without hidden files and system litter."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = sorted(_walk(root, ()))

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in IMAGE_SUFFIXES]


@dataclass(frozen=True)
class Layout:
    matches: Callable[[Folder], bool]
    read: Callable[[Folder], list[Sample]]


def _walk(folder: Path, above: tuple[Path, ...]) -> list[Path]:
    if folder.resolve() in above:  # A link back to a parent.
        return []
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise DataError(
            f"Cannot list {folder}: {error.strerror}. Name a folder that you can read."
        ) from error
    files = []
    for entry in entries:
        if entry.name.startswith((".", "~$")) or entry.name.lower() in _LITTER:
            continue
        path = folder / entry.name
        files += _walk(path, (*above, folder.resolve())) if entry.is_dir() else [path]
    return files
