"""The few pairs of images that are worth verifying."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import Any, Self, TypeVar

import cv2
import numpy as np
from scipy import sparse

from fedlens.data.audit.duplicates.verification import Keypoints
from fedlens.errors import StorageError
from fedlens.progress import track
from fedlens.seeds import generator

Item = TypeVar("Item")

_BYTES_IN_MEMORY = 2**28


class Spool(Sequence[Item]):
    """Threads may read it at once. Its file has no name, and ends with the `with` block."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._starts: list[int] = []
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: Any) -> Any:
        with self._lock:
            self._file.seek(self._starts[number])
            return pickle.load(self._file)

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            try:
                self._starts.append(self._file.seek(0, 2))
                pickle.dump(item, self._file)
            except OSError as error:
                raise StorageError(
                    f"The search for duplicates cannot write a temporary file: {error.strerror}. "
                    "Free some space, or set TMPDIR to a folder that has 70 kB for each image."
                ) from error


Pairs = set[tuple[int, int]]

_FREQUENCIES = 10
_LEAST_OUTLINE_SIMILARITY = 0.7
_ROWS_AT_ONCE = 256
_HASH_TABLES, _HASH_BITS = 12, 22
# A visual word in more images than this is a caption or a common texture.
_MOST_IMAGES_OF_A_WORD = 12
_LEAST_VOTES = 5
MOST_INDEXED = 10_000
"""Images in one index of words. In a larger one few words would be rare, and memory would grow."""

_index = np.indices((_FREQUENCIES, _FREQUENCIES)).reshape(2, -1)
# Weighted by frequency, or the coarse anatomy that all images share would dominate.
_OUTLINE_WEIGHT = np.hypot(*_index).astype(np.float32)
_MIRROR_SIGN = np.where(_index[1] % 2, -1, 1).astype(np.float32)


def outline(sketch: np.ndarray) -> np.ndarray:
    """Return a unit vector of the image's low frequencies."""
    small = cv2.resize(sketch.astype(np.float32), (32, 32), interpolation=cv2.INTER_AREA)
    vector = cv2.dct(small)[:_FREQUENCIES, :_FREQUENCIES].ravel() * _OUTLINE_WEIGHT
    return vector / (np.linalg.norm(vector) or 1)


def by_outline(outlines: np.ndarray, family: np.ndarray, neighbours: int) -> Pairs:
    """Return each image's nearest, as it is or mirrored, outside its own `family`."""
    pairs: Pairs = set()
    for start in range(0, len(outlines), _ROWS_AT_ONCE):
        block = outlines[start : start + _ROWS_AT_ONCE]
        scores = block @ outlines.T
        np.maximum(scores, (block * _MIRROR_SIGN) @ outlines.T, out=scores)
        scores[family[start : start + len(block), None] == family] = -1
        pairs |= _pairs(*_highest(scores, neighbours), _LEAST_OUTLINE_SIMILARITY, start)
    return pairs


def by_keypoints(keypoints: Sequence[Keypoints], family: np.ndarray, neighbours: int) -> Pairs:
    """Pair images that share the most rare visual words, which survive cropping and turning."""
    parts = np.array_split(np.arange(len(keypoints)), -(-len(keypoints) // MOST_INDEXED))
    with Spool[np.ndarray]() as words:
        words.extend(_words(keypoints))
        matches = [
            _most_votes(words, part, family, neighbours)
            for part in track(parts, "Matching keypoints")
        ]
    images, votes = map(np.hstack, zip(*matches, strict=True))
    best, votes = _highest(votes, neighbours)
    return _pairs(np.take_along_axis(images, best, axis=1), votes, _LEAST_VOTES)


def _words(keypoints: Sequence[Keypoints]) -> Iterator[np.ndarray]:
    """Give each image's words, as it is and mirrored: (2, words).

    A word is the side of some random planes that a descriptor is on.
    """
    planes = generator("visual words").normal(size=(128, _HASH_TABLES * _HASH_BITS))
    planes = planes.astype(np.float32)
    # Through the mean descriptor, or most descriptors would fall on one side.
    typical = np.mean(
        [k.unit_descriptors().mean(axis=0) for k in keypoints if len(k.points)] or [0], axis=0
    )
    powers, tables = 1 << np.arange(_HASH_BITS), np.arange(_HASH_TABLES) << _HASH_BITS
    for of_image in keypoints:
        sides = np.stack(
            [(of_image.unit_descriptors(flip) - typical) @ planes > 0 for flip in (False, True)]
        )
        words = sides.reshape(2, len(of_image.points), _HASH_TABLES, _HASH_BITS) @ powers + tables
        yield words.astype(np.int32).reshape(2, len(of_image.points) * _HASH_TABLES)


def _most_votes(
    words: Sequence[np.ndarray], indexed: np.ndarray, family: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find for each image those of `indexed` that share most words with it, and their votes."""
    # Column 0 takes all words that the index lacks.
    columns = np.zeros(_HASH_TABLES << _HASH_BITS, np.int32)
    known = np.unique(np.concatenate([words[number][0] for number in indexed]))
    columns[known] = np.arange(1, len(known) + 1)

    def incidence(of_images: list[np.ndarray]) -> sparse.csr_array:
        image_columns, starts = (
            columns[np.concatenate(of_images)],
            np.cumsum([0, *map(len, of_images)]),
        )
        entries = (np.ones(len(image_columns), np.float32), image_columns, starts.astype(np.int32))
        return sparse.csr_array(entries, (len(of_images), len(known) + 1)).sign()

    postings = incidence([words[number][0] for number in indexed]).T.tocsr()
    spread = np.diff(postings.indptr)
    postings.data = (
        np.where(spread > _MOST_IMAGES_OF_A_WORD, 0, 1 / spread.clip(1))
        .astype(np.float32)
        .repeat(spread)
    )
    postings.eliminate_zeros()
    neighbours = []
    for start in range(0, len(words), _ROWS_AT_ONCE):
        block = range(start, min(start + _ROWS_AT_ONCE, len(words)))
        plain, mirrored = zip(*(words[number] for number in block), strict=True)
        votes = ((incidence([*plain]) + incidence([*mirrored])) @ postings).toarray()
        votes[family[block, None] == family[indexed]] = -1
        neighbours.append(_highest(votes, count))
    best, votes = map(np.vstack, zip(*neighbours, strict=True))
    return indexed[best], votes


def _highest(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the columns and values of each row's highest scores. It overwrites them."""
    rows, columns, values = np.arange(len(scores)), [], []
    for _ in range(count):
        columns.append(best := scores.argmax(axis=1))
        values.append(scores[rows, best])
        scores[rows, best] = -1
    return np.column_stack(columns), np.column_stack(values)


def _pairs(others: np.ndarray, scores: np.ndarray, least: float, start: int = 0) -> Pairs:
    rows, ranks = np.nonzero(scores >= least)
    ends = np.sort([start + rows, others[rows, ranks]], axis=0)
    return set(zip(*ends.tolist(), strict=True))
