"""The few pairs of images that are worth verifying."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import sparse

from fedlens.data.audit.duplicates.keypoints import Keypoints
from fedlens.seeds import generator

Pairs = set[tuple[int, int]]

_FREQUENCIES = 10
_LEAST_OUTLINE_SIMILARITY = 0.7
_ROWS_AT_ONCE = 256
_HASH_TABLES, _HASH_BITS = 12, 22
# A visual word in more images than this is a caption or a common texture.
_MOST_IMAGES_OF_A_WORD = 12
_LEAST_VOTES = 5

_index = np.indices((_FREQUENCIES, _FREQUENCIES)).reshape(2, -1)
# Weighted by frequency, or the coarse anatomy that all images share would dominate.
_OUTLINE_WEIGHT = np.hypot(*_index).astype(np.float32)
_MIRROR_SIGN = np.where(_index[1] % 2, -1, 1).astype(np.float32)


def outline(sketch: np.ndarray) -> np.ndarray:
    """A unit vector of the image's low frequencies."""
    small = cv2.resize(sketch.astype(np.float32), (32, 32), interpolation=cv2.INTER_AREA)
    vector = cv2.dct(small)[:_FREQUENCIES, :_FREQUENCIES].ravel() * _OUTLINE_WEIGHT
    return vector / (np.linalg.norm(vector) or 1)


def by_outline(outlines: np.ndarray, family: np.ndarray, neighbours: int) -> Pairs:
    """Each image's nearest, as it is or mirrored, outside its own `family`."""
    pairs: Pairs = set()
    for start in range(0, len(outlines), _ROWS_AT_ONCE):
        block = outlines[start : start + _ROWS_AT_ONCE]
        scores = block @ outlines.T
        np.maximum(scores, (block * _MIRROR_SIGN) @ outlines.T, out=scores)
        pairs |= _best(scores, start, family, neighbours, _LEAST_OUTLINE_SIMILARITY)
    return pairs


def by_keypoints(keypoints: Sequence[Keypoints], family: np.ndarray, neighbours: int) -> Pairs:
    """Images that share the most rare visual words, which survive cropping and turning."""
    plain, mirrored = (_words(keypoints, flip) for flip in (False, True))
    words, columns = np.unique(np.concatenate([plain[1], mirrored[1]]), return_inverse=True)

    def incidence(images: np.ndarray, own: np.ndarray) -> sparse.csr_array:
        shape = (len(keypoints), len(words))
        return sparse.csr_array((np.ones(len(own), np.float32), (images, own)), shape).sign()

    index = incidence(plain[0], columns[: len(plain[1])])
    queries = index + incidence(mirrored[0], columns[len(plain[1]) :])
    spread = index.sum(axis=0)
    weights = np.where(spread > _MOST_IMAGES_OF_A_WORD, 0, 1 / spread.clip(1))
    postings = (index * weights).T.tocsr()
    pairs: Pairs = set()
    for start in range(0, len(keypoints), _ROWS_AT_ONCE):
        scores = (queries[start : start + _ROWS_AT_ONCE] @ postings).toarray()
        pairs |= _best(scores, start, family, neighbours, _LEAST_VOTES)
    return pairs


def _words(keypoints: Sequence[Keypoints], mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    """Image numbers and words. A word is the side of some random planes that a descriptor is on."""
    planes = generator("visual words").normal(size=(128, _HASH_TABLES * _HASH_BITS))
    # Through the mean descriptor, or most descriptors would fall on one side.
    typical = np.mean(
        [k.unit_descriptors().mean(axis=0) for k in keypoints if len(k.points)] or [0], axis=0
    )
    powers, tables = 1 << np.arange(_HASH_BITS), np.arange(_HASH_TABLES) << _HASH_BITS
    words = []
    for own in keypoints:
        sides = (own.unit_descriptors(mirrored) - typical) @ planes.astype(np.float32) > 0
        words.append(
            (sides.reshape(-1, _HASH_TABLES, _HASH_BITS) @ powers + tables).astype(np.int32).ravel()
        )
    images = np.repeat(np.arange(len(words), dtype=np.int32), [len(own) for own in words])
    return images, np.concatenate(words)


def _best(scores: np.ndarray, start: int, family: np.ndarray, count: int, least: float) -> Pairs:
    rows = np.arange(len(scores))
    scores[family[start + rows, None] == family] = -1
    pairs: Pairs = set()
    for _ in range(count):
        best = scores.argmax(axis=1)
        kept = scores[rows, best] >= least
        ends = np.sort([start + rows[kept], best[kept]], axis=0)
        pairs |= set(zip(*ends.tolist(), strict=True))
        scores[rows, best] = -1
    return pairs
