"""Which lesion masks belong to which image, where they are kept apart from the images."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedlens.data.images.formats import is_image, stem_of
from fedlens.data.images.mask_files import read_mask, zip_members
from fedlens.data.images.scan import Facts
from fedlens.data.names import word
from fedlens.data.sources.layouts.base import Folder, Sample
from fedlens.data.sources.layouts.companions import (
    IMAGE_FOLDER,
    MASK_FOLDER,
    image_stem,
    short_stems,
)
from fedlens.data.sources.listing import is_system_file, list_files
from fedlens.data.sources.sheets.columns import NAMES
from fedlens.data.sources.sheets.matching import FileMatcher
from fedlens.data.sources.sheets.shapes import FORMS_IN_WORDS, ShapeColumns, has_shapes
from fedlens.data.sources.sheets.table import read_table
from fedlens.errors import DataError

_MASK_ARCHIVE = re.compile(r".*(masks?|segmentations?|groundtruths?)")
_SUFFIXES_IN_A_ZIP = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".webp")
_KEYS = NAMES["file"] | {"id", "name"}


def with_masks(folder: Folder, samples: list[Sample]) -> list[Sample]:
    """Give each sample its masks."""
    return without_ambiguous_masks(folder, _matched(folder, samples))


def _matched(folder: Folder, samples: list[Sample]) -> list[Sample]:
    """Follow the site's `masks`. If that is left out, those that the layout found come first."""
    named = folder.source.masks
    if named is None:
        if any(sample.masks or sample.shapes for sample in samples):
            return samples
        for place in _likely_places(folder):
            try:
                samples = _from_files(folder, samples, place)
            except DataError:
                folder.notes.append(
                    "A zip file of masks is damaged, and is left out. To see which, name it as the "
                    "site's masks."
                )
        return samples
    samples = [replace(sample, masks=(), shapes=()) for sample in samples]
    if named == "none" or not samples:
        return samples
    assert isinstance(named, Path)
    read = _from_files if named.is_dir() or named.suffix.lower() == ".zip" else _from_sheet
    samples = read(folder, samples, named)
    if not any(sample.masks or sample.shapes for sample in samples):
        raise DataError(
            f"No mask in {named} matches an image in {folder.root}. Name each mask as its image, "
            "as in x.png or x_mask.png, or set the site's masks to none."
        )
    return samples


def _likely_places(folder: Folder) -> list[Path]:
    """Archives among the images and, beside a folder called `images`, archives and folders."""
    root = folder.root
    near = list(folder.files) if root.is_dir() else []
    if root.is_dir() and IMAGE_FOLDER.fullmatch(word(root.name)):
        near += sorted(root.parent.glob("[!.]*"))
    return [
        path
        for path in near
        if (path.suffix.lower() == ".zip" and _MASK_ARCHIVE.fullmatch(word(path.stem)))
        or (MASK_FOLDER.fullmatch(word(path.name)) and path.is_dir())
    ]


def _from_files(folder: Folder, samples: Sequence[Sample], place: Path) -> list[Sample]:
    if place.is_dir():
        images = {sample.path for sample in samples}
        listing = list_files(place, folder.left_out, folder.left_out)
        files = [path for path in listing if is_image(path) and path not in images]
    else:
        files = [
            path
            for path in zip_members(place)
            if path.suffix.lower() in _SUFFIXES_IN_A_ZIP
            and not any(map(is_system_file, path.parts[len(place.parts) :]))
        ]
    find = FileMatcher((sample.path for sample in samples), folder.root, ())
    masks_of: dict[Path, list[Path]] = defaultdict(list)
    shortened = short_stems(sample.path for sample in samples)
    problems, strays = [], 0
    for file in files:
        stems = (stem_of(file), image_stem(stem_of(file)))
        within = "/".join(file.parts[len(place.parts) : -1])
        keys = (key for stem in stems for key in (f"{within}/{stem}", stem))
        matches = next(filter(None, map(find, keys)), [])
        if not matches:
            matches = shortened.get(stems[1], [])
            matches = [path for path in matches if path.parent.name == file.parent.name] or matches
        if len(matches) == 1:
            masks_of[matches[0]].append(file)
        elif matches:
            problems.append(
                f"{file}: it fits {len(matches)} images; put it in their folders' names"
            )
        else:
            folder.left_out[file] = "it is a mask that fits no image"
            strays += 1
    if not place.is_dir():
        folder.left_out[place] = "it holds masks"
    folder.notes.append(
        f"{len(masks_of):,} images have masks in {'a folder' if place.is_dir() else 'a zip file'}."
        + (f" {strays:,} masks there match no image, and are left out." if strays else "")
    )
    folder.report_masks(problems)
    return [replace(one, masks=(*one.masks, *masks_of.get(one.path, ()))) for one in samples]


def _from_sheet(folder: Folder, samples: Sequence[Sample], path: Path) -> list[Sample]:
    table = read_table(
        path,
        lambda words: bool(words & _KEYS) and has_shapes(words),
        f"A sheet of lesions needs a column called file, and the columns {FORMS_IN_WORDS}.",
    )
    columns = ShapeColumns.of(table)
    assert columns
    keys = [column for column in table.columns if word(column) in _KEYS]
    key = min(keys, key=lambda column: word(column) not in NAMES["file"])
    names = [record.cells[key] for record in table.records]
    find = FileMatcher((sample.path for sample in samples), folder.root, names)
    rows_of, strays = defaultdict(list), 0
    for record, name in zip(table.records, names, strict=True):
        if len(matches := find(name)) == 1:
            rows_of[matches[0]].append(record)
        elif matches:
            reason = f"'{name}' fits {len(matches)} files; give its folder too"
            folder.unmatched.append(f"{record.where}: {reason}")
        strays += not matches
    folder.notes.append(
        f"{columns}" + (f" {strays:,} rows match no image, and are left out." if strays else "")
    )
    shapes = folder.read_shapes(columns, rows_of)
    return [replace(sample, shapes=shapes.get(sample.path, ())) for sample in samples]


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
            may_be_white = mask.marks_border and not mask.is_numbered
            looks.append(_Look(path, mask.light_ground, may_be_white, sideways, image))
    return looks


def _inverted(looks: Sequence[_Look]) -> Iterator[tuple[Path, str]]:
    """Yield the masks that may be black on white.

    Among masks on white, one with a white border may mark most of its image, or little.
    """
    doubtful = [look for look in looks if look.marks_border and not look.light_ground]
    if len(doubtful) + sum(look.light_ground for look in looks) > len(looks) / 2:
        yield from ((look.path, _INVERTED) for look in doubtful)


def _turned(looks: Sequence[_Look]) -> Iterator[tuple[Path, str]]:
    """Yield the masks that may be turned against their images.

    Where a mask's shape does not tell how it was drawn, the others must all be upright.
    """
    known_upright = {look.sideways for look in looks if look.shows_frame} == {False}
    for look in looks:
        if look.sideways and look.image.orientation < 5:
            yield look.path, _SIDEWAYS
        elif look.image.orientation != 1 and not (look.shows_frame or known_upright):
            yield look.path, _EITHER_WAY
