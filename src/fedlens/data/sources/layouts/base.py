"""What a layout is given, and what it returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fedlens.data.images.formats import is_image
from fedlens.data.images.scan import Scanner
from fedlens.data.sources.sheets.shapes import Shape, ShapeColumns
from fedlens.data.sources.sheets.table import Record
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
    shapes: tuple[Shape, ...] = ()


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
        if not self.root.is_dir():
            return [self.root]
        masks = self.source.masks
        inside = isinstance(masks, Path) and self.root in masks.parents
        return [path for path in list_files(self.root) if not (inside and masks in path.parents)]

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.files if is_image(path)]

    def report_masks(self, problems: Sequence[str]) -> None:
        """Masks that were asked for must be right. Those that were only found stop no run."""
        if self.source.masks:
            self.unmatched += problems
        elif problems:
            self.notes.append(
                f"{len(problems):,} masks cannot be used, and are left out. To see why, name "
                "their folder, zip file or sheet as the site's masks."
            )

    def read_shapes(
        self, columns: ShapeColumns, rows_of: Mapping[Path, Sequence[Record]]
    ) -> dict[Path, tuple[Shape, ...]]:
        shapes: dict[Path, tuple[Shape, ...]] = {}
        problems = []
        for path, records in rows_of.items():
            for record in records:
                try:
                    if shape := columns.read(record):
                        shapes[path] = (*shapes.get(path, ()), shape)
                except ValueError as error:
                    problems.append(f"{record.where}: {error}")
        self.report_masks(problems)
        return shapes


@dataclass(frozen=True)
class Layout:
    matches: Callable[[Folder], bool]
    read: Callable[[Folder], list[Sample]]


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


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
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            files += list_files(folder / entry.name, (*above, real))
        elif entry.is_file() or entry.is_symlink():  # A broken link is reported when it is read.
            files.append(folder / entry.name)
    return files
