"""CBIS-DDSM (Lee et al. 2017), as DICOM or JPEG: one crop for each abnormality."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.sheets.table import read_columns
from fedlens.errors import DataError

_SHEET = re.compile(
    r"(mass|calc)[_-]case[_-]description[_-](train|test)[_-]set\.csv", re.IGNORECASE
)
_PATH_COLUMNS = ("cropped image file path", "ROI mask file path")
_KEPT = ("breast_density", "left or right breast", "image view", "abnormality type", "pathology")
_LABELS = {"MALIGNANT": "malignant", "BENIGN": "benign", "BENIGN_WITHOUT_CALLBACK": "benign"}


@dataclass(frozen=True)
class Case:
    where: str
    patient: str
    label: str
    split: str
    folders: tuple[str, ...]
    """The DICOM edition files a case under its name, the JPEG edition under its series."""
    columns: dict[str, str]


def matches(folder: Folder) -> bool:
    return any(_SHEET.fullmatch(path.name) for path in folder.files)


def read_cases(files: list[Path]) -> list[Case]:
    cases = []
    for path in {path.name: path for path in files}.values():
        if name := _SHEET.fullmatch(path.name):
            for record in read_columns(path, ("patient_id", *_KEPT, *_PATH_COLUMNS)).records:
                cells = record.cells
                if (label := _LABELS.get(cells["pathology"].upper())) is None:
                    raise DataError(f"{record.where}: unknown pathology. Use the published sheets.")
                paths = [cells[column].split("/") for column in _PATH_COLUMNS]
                folders = tuple(part for parts in paths for part in (*parts[:1], *parts[-2:-1]))
                kept = {key: cells[key] for key in _KEPT}
                cases.append(
                    Case(record.where, cells["patient_id"], label, name[2].lower(), folders, kept)
                )
    return cases


def read(folder: Folder) -> list[Sample]:
    if not folder.images:
        raise DataError(
            f"{folder.root} has the CBIS-DDSM sheets and no images. Name a folder with both."
        )
    under = defaultdict(list)
    for path in folder.images:
        for name in path.parts[len(folder.root.parts) : -1]:
            under[name].append(path)
    cases = [
        (case, list(dict.fromkeys(path for name in case.folders for path in under.get(name, ()))))
        for case in read_cases(folder.files)
    ]
    facts = folder.scanner.scan([path for _, files in cases for path in files])
    samples = []
    for case, files in cases:
        # The sheets often swap the crop and the mask, so go by what the files show.
        crops = [path for path in files if path in facts and not facts[path].mask_like]
        if crops:
            crop = min(crops, key=lambda path: facts[path].width * facts[path].height)
            samples.append(
                Sample(crop, case.label, case.patient, split=case.split, columns=case.columns)
            )
        elif all(path in facts for path in files):
            folder.unmatched.append(f"{case.where}: no crop was found for {case.folders[0]}")
    folder.notes.append("Samples are the abnormality crops; 'benign without callback' is benign.")
    return samples


LAYOUT = Layout(matches, read)
