"""The generator's output: class folders of `phantom-0001-2.png`, for patient 0001."""

import re
from dataclasses import replace
from pathlib import Path

from fedlens.data.sources.layouts import class_folders
from fedlens.data.sources.layouts.base import Folder, Layout, Sample

_NAME = re.compile(r"phantom-\d+-\d+(_mask)?")


def is_generated(path: str) -> bool:
    """Tell a generated image by its name, so that the label survives a manifest or a copy."""
    return bool(_NAME.fullmatch(Path(path).stem))


def matches(folder: Folder) -> bool:
    return bool(folder.images) and all(_NAME.fullmatch(path.stem) for path in folder.images)


def read(folder: Folder) -> list[Sample]:
    samples = class_folders.read(folder)
    return [replace(sample, patient=sample.path.stem.rpartition("-")[0]) for sample in samples]


LAYOUT = Layout(matches, read)
