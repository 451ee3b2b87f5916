"""What a layout is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fedlens.data.images.formats import is_image
from fedlens.data.images.scan import Scanner
from fedlens.data.names import is_missing, same_name
from fedlens.data.sources.layouts.companions import Originals, find_originals
from fedlens.data.sources.listing import list_files
from fedlens.data.sources.sheets.shapes import Shape, ShapeColumns
from fedlens.data.sources.sheets.table import Record
from fedlens.params.source import Source
from fedlens.params.target import TargetSettings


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
    groups: tuple[str, ...] = ()
    """Samples that share one of these stay together, as those of a lesion or a study do."""


@dataclass
class Folder:
    """A source's files, and what a layout has to say about them."""

    root: Path
    source: Source
    scanner: Scanner
    name: str = "data"
    classes: frozenset[str] = frozenset()
    """Those that the params name, each as `names.same_name` gives it."""
    target: TargetSettings = field(default_factory=TargetSettings)
    unmatched: list[str] = field(default_factory=list)
    """Rows without an image, and images without a label."""
    refused: dict[Path, str] = field(default_factory=dict)
    """Those images, with the reason."""
    remedies: list[str] = field(default_factory=list)
    """What else may help with those."""
    notes: list[str] = field(default_factory=list)
    """What was inferred or left out, without any path or id."""
    cautions: list[str] = field(default_factory=list)
    """The same, where it may be wrong."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """Files that are no fault and no sample, with the reason."""
    inferred: dict[str, Any] = field(default_factory=dict)
    """The site's params that would say what was inferred."""
    has_classes: bool = True
    """False where no folder or column tells one class from another."""

    @cached_property
    def files(self) -> list[Path]:
        if not self.root.is_dir():
            return [self.root]
        masks = self.source.masks
        inside = isinstance(masks, Path) and self.root in masks.parents
        files = list_files(self.root, self.left_out, self.scanner.unreadable)
        return [path for path in files if not (inside and masks in path.parents)]

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.files if is_image(path)]

    @cached_property
    def originals(self) -> Originals:
        """The images that are neither masks nor, unless those are kept, augmented copies."""
        originals = find_originals(self.images, self.root, self.source.augmented == "keep")
        self.left_out |= originals.left_out
        return originals

    def refuse(self, path: Path, reason: str) -> None:
        self.refused[path] = reason
        self.unmatched.append(f"{path}: {reason}")

    def setting(self, key: str, value: str) -> str:
        return f"data.sites.{self.name}.{key}={value}"

    def is_blank(self, cell: str, path: Path) -> bool:
        """Return whether a cell is empty.

        `NA` is a missing value, unless the params or the image's folder name it.
        """
        if not is_missing(cell):
            return False
        stated = self.source.sheet.not_missing if self.source.sheet else ()
        named = {*self.classes, *map(same_name, (*stated, *path.parts[-4:-1]))}
        return not cell or same_name(cell) not in named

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
