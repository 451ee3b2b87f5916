"""BreakHis (Spanhol et al. 2016): class and patient are in `SOB_B_A-14-22549AB-100-001.png`."""

import re

from fedlens.data.names import split_name
from fedlens.data.sources.layouts.base import Folder, Layout, Sample

# Slides 22549AB and 22549CD may be one person's, so the patient is the number alone.
_NAME = re.compile(r"SOB_(?P<label>[BM])_[A-Z]+[-_]\d+-(?P<patient>\d+)[A-Za-z]*-\d+-\d+")
_LABELS = {"B": "benign", "M": "malignant"}


def matches(folder: Folder) -> bool:
    return any(_NAME.fullmatch(path.stem) for path in folder.images)


def read(folder: Folder) -> list[Sample]:
    samples = []
    for path in folder.originals.masks:
        if name := _NAME.fullmatch(path.stem):
            # The published folds, and many copies, sort the files into train and test folders.
            splits = filter(None, map(split_name, path.parts[len(folder.root.parts) : -1]))
            split = next(splits, None)
            samples.append(Sample(path, _LABELS[name["label"]], name["patient"], split=split))
        else:
            folder.refuse(path, "it is not named as BreakHis images are")
    return samples


LAYOUT = Layout(matches, read)
