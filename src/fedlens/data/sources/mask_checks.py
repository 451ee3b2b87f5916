"""Masks that can be read in two ways, which shows only beside the other masks of their site."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedlens.data.images.mask_files import read_mask
from fedlens.data.images.scan import Facts
from fedlens.data.sources.layouts.base import Folder, Sample
from fedlens.errors import DataError

_LOOKED_AT = 16
_INVERTED = (
    "the masks seem to have a white ground, and this mask's ground cannot be told from its "
    "lesion; invert the masks, so that their ground is black"
)
_SIDEWAYS = "the mask is turned by a quarter against its image; rotate it to fit"
_EITHER_WAY = (
    "its photo has an EXIF rotation, and the mask may be drawn on the stored or on the rotated "
    "pixels; save both upright, without the EXIF orientation"
)


class _Look(NamedTuple):
    """How one mask lies on its image."""

    path: Path
    light_ground: bool
    marks_border: bool
    sideways: bool
    image: Facts

    @property
    def shows_frame(self) -> bool:
        """Whether its shape tells if it was drawn on a photo's stored pixels or on upright ones."""
        return self.image.orientation >= 5 and abs(self.image.width / self.image.height - 1) > 0.03


def without_ambiguous_masks(folder: Folder, samples: list[Sample]) -> list[Sample]:
    """Report and remove the masks whose ground or orientation is in doubt.

    All masks are read only if a few of them give cause, or an image is stored turned.
    """
    facts = folder.scanner.scan([sample.path for sample in samples if sample.masks])
    pairs = [(mask, facts[s.path]) for s in samples if s.path in facts for mask in s.masks]
    few = _looks(pairs[:: 1 + len(pairs) // _LOOKED_AT], folder)
    is_odd = any(look.light_ground or look.marks_border or look.sideways for look in few)
    looks = _looks([pair for pair in pairs if is_odd or pair[1].orientation != 1], folder)
    problems = dict(_turned(looks)) | dict(_inverted(looks) if is_odd else ())
    folder.report_masks([f"{path}: {problem}" for path, problem in problems.items()])
    folder.left_out |= dict.fromkeys(problems, "it is a mask that can be read in two ways")
    return [
        replace(sample, masks=()) if problems.keys() & sample.masks else sample
        for sample in samples
    ]


def _looks(pairs: Iterable[tuple[Path, Facts]], folder: Folder) -> list[_Look]:
    looks = []
    for path, image in pairs:
        with suppress(DataError):  # A damaged mask is reported where it is used.
            mask = read_mask(path, folder.scanner.frame)
            sideways = mask.is_sideways(image.width, image.height)
            looks.append(_Look(path, mask.light_ground, mask.marks_border, sideways, image))
    return looks


def _inverted(looks: Sequence[_Look]) -> Iterator[tuple[Path, str]]:
    """Among masks on white, one with a white border may mark most of its image, or little."""
    doubtful = [look for look in looks if look.marks_border and not look.light_ground]
    if len(doubtful) + sum(look.light_ground for look in looks) > len(looks) / 2:
        yield from ((look.path, _INVERTED) for look in doubtful)


def _turned(looks: Sequence[_Look]) -> Iterator[tuple[Path, str]]:
    """Where a mask's shape does not tell how it was drawn, the others must all be upright."""
    known_upright = {look.sideways for look in looks if look.shows_frame} == {False}
    for look in looks:
        if look.sideways and look.image.orientation < 5:
            yield look.path, _SIDEWAYS
        elif look.image.orientation != 1 and not (look.shows_frame or known_upright):
            yield look.path, _EITHER_WAY
