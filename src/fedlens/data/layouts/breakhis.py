"""BreakHis (Spanhol et al. 2016): class and patient are in `SOB_B_A-14-22549AB-100-001.png`."""

import re

from fedlens.data.layouts.base import Folder, Layout, Sample
from fedlens.errors import DataError, listed

# Slides 22549AB and 22549CD may be one person's, so the patient is the number alone.
_NAME = re.compile(r"SOB_(?P<label>[BM])_[A-Z]+[-_]\d+-(?P<patient>\d+)[A-Za-z]*-\d+-\d+")
_LABELS = {"B": "benign", "M": "malignant"}


def matches(folder: Folder) -> bool:
    return any(_NAME.fullmatch(path.stem) for path in folder.images)


def read(folder: Folder) -> list[Sample]:
    names = {path: _NAME.fullmatch(path.stem) for path in folder.images}
    if strangers := [path for path, name in names.items() if not name]:
        raise DataError(
            f"These files are not named as BreakHis images are: {listed(strangers, 3)}. "
            "Move them out of the data, or set the site's layout."
        )
    return [
        Sample(path, _LABELS[name["label"]], name["patient"])
        for path, name in names.items()
        if name
    ]


LAYOUT = Layout(matches, read)
