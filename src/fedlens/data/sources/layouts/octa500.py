"""OCTA-500 (Li et al.): `OCTA(FULL)/10001.bmp`, labelled by `Text labels.xlsx`."""

from pathlib import Path

from fedlens.data.names import word
from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.sheets.table import read_columns
from fedlens.errors import DataError, listed


def _sheets(folder: Folder) -> list[Path]:
    return [
        path
        for path in folder.files
        if path.suffix.lower() in (".xlsx", ".xls", ".csv") and word(path.stem) == "textlabels"
    ]


def matches(folder: Folder) -> bool:
    folders = {path.parent.name for path in folder.files}
    return any(word(name) == "octafull" for name in folders)


def read(folder: Folder) -> list[Sample]:
    if not (sheets := _sheets(folder)):
        raise DataError(
            f"OCTA-500 is labelled by 'Text labels.xlsx', which is not in {folder.root}. Add it."
        )
    projection = folder.source.projection
    images = {p.stem: p for p in folder.images if word(p.parent.name) == word(projection)}
    if not images:
        others = sorted({p.parent.name for p in folder.images if p.parent.name.startswith("OCT")})
        raise DataError(
            f"There is no folder '{projection}'. Set projection to one of {listed(others)}."
        )
    samples = []
    for sheet in sheets:
        for record in read_columns(sheet, ("ID", "Disease")).records:
            columns = dict(record.cells)
            subject, label = columns.pop("ID"), columns.pop("Disease")
            if subject in images and label:
                samples.append(Sample(images.pop(subject), label, subject, columns=columns))
            elif label:
                folder.unmatched.append(f"{record.where}: no image matches '{subject}'")
    for path in images.values():
        folder.refuse(path, "no row labels it")
    return samples


LAYOUT = Layout(matches, read)
