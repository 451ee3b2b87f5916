"""The first read of each file: is it sound, what is in it, and a small grey sketch of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from fedlens.data.images.decode import DECODER_VERSION, decode, read_header
from fedlens.data.images.formats import SCREEN_CAPTURE, NotAnImage, UnusableImage
from fedlens.data.images.intensity import Window
from fedlens.data.images.store import load_unchanged
from fedlens.data.images.threads import Item, Result, ahead
from fedlens.progress import track
from fedlens.storage.cache import Cache, FileIndex
from fedlens.storage.files import file_digest, signature

# Raise this when `Facts` or a sketch changes.
SCAN_VERSION = 5
_SKETCH_SIDES = (32, 64, 128, 256)

_ITEMS_AT_ONCE = 512


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], label: str
) -> Iterable[Result]:
    """Yield the results in order, with a progress bar, and few of them in memory at once."""

    def results() -> Iterator[Result]:
        with threadpool_limits(1, user_api="blas"):
            yield from ahead(work, items, _ITEMS_AT_ONCE)

    return track(results(), label, len(items)) if items else ()


class Facts(NamedTuple):
    digest: str
    width: int
    height: int
    format: str
    header: dict[str, str]
    stored_size: tuple[int, int]
    orientation: int = 1
    frames: int = 1
    window: Window | None = None
    blank: bool = False
    mask_like: bool = False
    """Whether it has one dark and one bright level, give or take compression."""


class Sketches:
    """Grey copies of at most 256 px, for finding duplicates without decoding again."""

    def __init__(self, frame: int | str | None, cache: Cache) -> None:
        self.frame = frame
        self.signature = signature("sketch", SCAN_VERSION, DECODER_VERSION, frame)
        self._shelves = {
            side: cache.shelf(self.signature, (side, side), np.uint8, in_memory=False)
            for side in _SKETCH_SIDES
        }

    def put(self, digest: str, sketch: np.ndarray) -> None:
        side = _side_for(*sketch.shape)
        if digest not in self._shelves[side]:
            canvas = np.zeros((side, side), np.uint8)
            canvas[: sketch.shape[0], : sketch.shape[1]] = sketch
            self._shelves[side].put(digest, canvas)

    def get(self, path: str, digest: str, width: int, height: int) -> np.ndarray:
        width, height = sketch_size(width, height)
        if (canvas := self._shelves[_side_for(width, height)].get(digest)) is not None:
            return np.ascontiguousarray(canvas[:height, :width])
        sketch = _sketch(Image.fromarray(load_unchanged(path, digest, self.frame)).convert("L"))
        self.put(digest, sketch)
        return sketch


def _side_for(*sides: int) -> int:
    return next(side for side in _SKETCH_SIDES if side >= max(sides))


def sketch_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, _SKETCH_SIDES[-1] / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _sketch(grey: Image.Image) -> np.ndarray:
    return np.asarray(grey.resize(sketch_size(*grey.size), Image.Resampling.BILINEAR))


class Scanner:
    def __init__(self, root: Path, sketches: Sketches) -> None:
        self._sketches, self.frame = sketches, sketches.frame
        self._index = FileIndex(sketches.signature, str(root))
        self._facts: dict[Path, Facts | None] = {}
        self.unreadable: dict[Path, str] = {}
        self.documents: dict[Path, str] = {}
        """DICOM objects that are no fault and no sample, such as reports and scout views."""

    def scan(self, paths: Sequence[Path]) -> dict[Path, Facts]:
        """Return the facts of those files that are sound images."""
        new = []
        for path in dict.fromkeys(paths):
            if path not in self._facts:
                known = self._index.get(path)
                self._facts[path] = Facts(*known) if known else None
                new += [] if known else [path]
        for path, result in zip(new, in_threads(self._read, new, "Reading images"), strict=True):
            if isinstance(result, NotAnImage):
                self.documents[path] = str(result)
            elif isinstance(result, UnusableImage):
                self.unreadable[path] = str(result)
            else:
                self._facts[path], sketch = result
                if sketch is not None:
                    self._index.put(path, result[0])
                    self._sketches.put(result[0].digest, sketch)
        self._index.save()
        self._leave_out_ancillary()
        return {path: facts for path in paths if (facts := self._facts[path])}

    def _leave_out_ancillary(self) -> None:
        """Move scouts, dose reports and screen captures to `documents`, unless they are the data.

        Some sites have nothing but screen captures, so those give way within a study only.
        """
        headers = {path: facts.header for path, facts in self._facts.items() if facts}
        studies = {header.get("study") for header in headers.values() if "role" not in header}
        has_others = any(own.get("role") in (None, SCREEN_CAPTURE) for own in headers.values())
        for path, header in headers.items():
            role = header.get("role")
            if role and (
                header.get("study", "") in studies or (has_others and role != SCREEN_CAPTURE)
            ):
                self._facts[path], self.documents[path] = None, f"it is a DICOM study's {role}"

    def _read(self, path: Path) -> tuple[Facts, np.ndarray | None] | UnusableImage:
        try:
            digest = file_digest(path)
            image, header, window = decode(path, self.frame)
        except OSError as error:
            return UnusableImage(f"{error.strerror}; restore or remove it")
        except UnusableImage as error:
            return error
        grey = image.convert("L")
        counts = np.array(grey.histogram())
        low, high = np.flatnonzero(counts)[[0, -1]].tolist()
        mask_like = bool(counts[high // 8 + 1 : high - high // 8].sum() < 0.01 * counts.sum())
        width, height = image.size
        looks = (high - low < 3, mask_like)
        return Facts(digest, width, height, *header, window, *looks), _sketch(grey)


class HeaderScanner(Scanner):
    """For a quick look. It decodes nothing, so a path stands in for each file's digest."""

    def _read(self, path: Path) -> tuple[Facts, None] | UnusableImage:
        try:
            header = read_header(path, self.frame)
        except OSError as error:
            return UnusableImage(f"{error.strerror}; restore or remove it")
        except UnusableImage as error:
            return error
        width, height = header.stored_size
        return Facts(signature(str(path)), width, height, *header), None
