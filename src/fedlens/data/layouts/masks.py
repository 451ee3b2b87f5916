"""Lesion masks that lie beside their images, as `x_mask.png` and `x_mask_1.png` beside `x.png`."""

import re
from collections import defaultdict
from pathlib import Path

_MASK = re.compile(r"(.+)[_ -]mask(?:[_ -]?\d+)?", re.IGNORECASE)


def pair_masks(files: list[Path]) -> dict[Path, tuple[Path, ...]]:
    """Each file that is not a mask, with its masks."""
    masks, images = defaultdict(list), []
    for path in files:
        if match := _MASK.fullmatch(path.stem):
            masks[path.parent, match[1]].append(path)
        else:
            images.append(path)
    return {path: tuple(masks.get((path.parent, path.stem), ())) for path in images}
