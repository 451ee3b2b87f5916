"""BUSI (Al-Dhabyani et al. 2020): `benign/benign (1).png` beside its masks; no patient ids."""

import re

from fedlens.data.sources.layouts import class_folders
from fedlens.data.sources.layouts.base import Folder, Layout

_NAME = re.compile(r"(benign|malignant|normal) \(\d+\)(_mask(_\d+)?)?")


def matches(folder: Folder) -> bool:
    return bool(folder.images) and all(_NAME.fullmatch(path.stem) for path in folder.images)


LAYOUT = Layout(matches, class_folders.read)
