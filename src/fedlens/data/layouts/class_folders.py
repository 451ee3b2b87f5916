"""One folder for each class, under any number of wrapping folders."""

import os
from pathlib import Path

from fedlens.data.layouts.base import Folder, Layout, Sample
from fedlens.data.layouts.masks import pair_masks
from fedlens.errors import DataError, listed

_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})


def read(folder: Folder) -> list[Sample]:
    images = pair_masks(folder.images)
    if not images:
        return []
    top = Path(os.path.commonpath({path.parent for path in images}))
    loose = [path for path in images if path.parent == top]
    if len(loose) == len(images):
        return [Sample(path, top.name, masks=masks) for path, masks in images.items()]
    if loose:
        raise DataError(
            f"Some images in {top} are in no class folder: {listed([p.name for p in loose])}. "
            "Move each into the folder of its class, or out of the data."
        )
    samples = [Sample(p, p.parts[len(top.parts)], masks=masks) for p, masks in images.items()]
    if {sample.label.lower() for sample in samples} <= _SPLIT_NAMES:
        raise DataError(
            f"The folders in {top} name splits, not classes. Put the images in one folder for "
            "each class; fedlens splits them by group."
        )
    return samples


LAYOUT = Layout(matches=lambda folder: True, read=read)
