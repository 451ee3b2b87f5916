"""What a layout is given, and what it returns."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fedlens.data.images.formats import is_image
from fedlens.data.images.scan import Scanner
from fedlens.errors import DataError
from fedlens.params.source import Source

_LITTER = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "dicomdir"})


@dataclass(frozen=True, slots=True)
class Sample:
    path: Path
    label: str
    patient: str | None = None
    masks: tuple[Path, ...] = ()
    site: str | None = None
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """Further columns of the manifest: the user's own, or those of a corrected manifest."""


@dataclass
class Folder:
    """A source's files, and what a layout has to say about them."""

    root: Path
    source: Source
    scanner: Scanner
    unmatched: list[str] = field(default_factory=list)
    """Rows without an image, and images without a label."""
    notes: list[str] = field(default_factory=list)
    """What was inferred or left out, without any path or id."""

    @cached_property
    def files(self) -> list[Path]:
        return list_files(self.root) if self.root.is_dir() else [self.root]

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.files if is_image(path)]


@dataclass(frozen=True)
class Layout:
    matches: Callable[[Folder], bool]
    read: Callable[[Folder], list[Sample]]


def list_files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """In order, without hidden files and system litter."""
    if (real := folder.resolve()) in above:  # A link back to a parent.
        return []
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(
            f"Cannot list {folder}: {error.strerror}. Name a folder that you can read."
        ) from error
    files = []
    for entry in entries:
        if entry.name.startswith((".", "~$")) or entry.name.lower() in _LITTER:
            continue
        if entry.is_dir():
            files += list_files(folder / entry.name, (*above, real))
        elif entry.is_file() or entry.is_symlink():  # A broken link is reported when it is read.
            files.append(folder / entry.name)
    return files
