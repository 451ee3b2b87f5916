"""A manifest that was exported, and perhaps corrected: exactly its rows, as it has them."""

from pathlib import Path

from fedlens.data import names
from fedlens.data.images.masks import SHAPE
from fedlens.data.manifest_file import DERIVED, TARGET, read_manifest
from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.sheets.shapes import Shape
from fedlens.errors import DataError
from fedlens.storage.moves import Moves

_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls")


def matches(folder: Folder) -> bool:
    return folder.root.suffix.lower() in _SUFFIXES and folder.root.is_file()


def read(folder: Folder) -> list[Sample]:
    moves = Moves.of_project()

    def located(text: str) -> Path:
        as_written = folder.root.parent / moves.path(text)
        return (
            as_written
            if "\\" not in text or as_written.exists()
            else located(text.replace("\\", "/"))
        )

    samples, seen = [], set()
    for record in read_manifest(folder.root, ("path", "label")):
        cells = {key: cell for key, cell in record.cells.items() if cell and key not in DERIVED}
        label = cells.get("label", "")
        folder.has_classes &= record.cells.get(TARGET) != "mask"
        # An export has no missing labels, so its `NA` is a class.
        is_class = "format_version" in record.cells and label.isalpha()
        if "path" not in cells or (not is_class and folder.is_blank(label, Path(cells["path"]))):
            folder.unmatched.append(f"{record.where}: it lacks a path or a label")
            continue
        if (path := located(cells.pop("path"))) in seen:
            raise DataError(f"{record.where} lists {path} a second time. Remove one of the rows.")
        seen.add(path)
        masks = {text: SHAPE.fullmatch(text) for text in cells.pop("masks", "").split("|") if text}
        samples.append(
            Sample(
                path,
                names.tidy(cells.pop("label")),
                cells.pop("patient", None),
                tuple(located(text) for text, shape in masks.items() if not shape),
                cells.pop("site", None),
                cells.pop("split", None),
                cells,
                tuple(_shape(*shape.groups()) for shape in masks.values() if shape),
            )
        )
    return samples


def _shape(kind: str, edges: str) -> Shape:
    left, top, right, bottom = map(float, edges.split())
    return Shape(kind, (left, top, right, bottom), (1, 1))


LAYOUT = Layout(matches, read)
