"""Files that lie among the samples and are none: masks, and augmented copies."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedlens.data.names import word

MASK_FILE = re.compile(r"(.+?)[_ .-](?:mask|seg|segmentation|gt)(?:[_ -]?\d+)?", re.IGNORECASE)
MASK_FOLDER = re.compile(r"(lesion|roi|segmentation)?masks?|segmentations?|groundtruths?|gt")
IMAGE_FOLDER = re.compile(r"images?|imgs?")
_AUGMENTED_FILE = re.compile(r"(^|[_ -])aug(mented|mentation)?[_ -]?\d*($|_)")
_AUGMENTED_FOLDER = re.compile(r"aug(mented|mentations?)?(data|dataset|images)?")


@dataclass(frozen=True)
class Originals:
    masks: dict[Path, tuple[Path, ...]]
    """Each original image, with its masks."""
    notes: list[str]


def find_originals(files: Sequence[Path], root: Path) -> Originals:
    masks, images, augmented = defaultdict(list), {}, 0
    for path in files:
        folders = [word(name) for name in path.parts[len(root.parts) : -1]]
        # `benign/masks/1.png` belongs to `benign/images/1.png` and to `benign/1.png`.
        place = tuple(
            f for f in folders if not (MASK_FOLDER.fullmatch(f) or IMAGE_FOLDER.fullmatch(f))
        )
        named = MASK_FILE.fullmatch(path.stem)
        if _is_augmented(path.stem) or any(map(_AUGMENTED_FOLDER.fullmatch, folders)):
            augmented += 1
        elif named or any(map(MASK_FOLDER.fullmatch, folders)):
            masks[place, named[1] if named else path.stem].append(path)
        else:
            images[path] = (place, path.stem)
    counts = {"masks": sum(map(len, masks.values())), "augmented copies": augmented}
    return Originals(
        {path: tuple(masks.get(key, ())) for path, key in images.items()},
        [f"{count:,} {what} are not taken for samples." for what, count in counts.items() if count],
    )


def _is_augmented(stem: str) -> bool:
    # Case matters, and a year beside it: `12_Aug_2020` and `12_aug_2020` are dates.
    return bool(_AUGMENTED_FILE.search(stem)) and not re.search(
        r"\d[_ -]aug[_ -](19|20)\d\d\b", stem
    )
