"""Finding the near duplicates among a manifest's rows."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

import cv2
import numpy as np
import pandas as pd

from fedlens.data.audit.duplicates import Link, candidates
from fedlens.data.audit.duplicates.candidates import Spool
from fedlens.data.audit.duplicates.verification import (
    Keypoints,
    aligned_inliers,
    find_keypoints,
    same_frame,
)
from fedlens.data.images.scan import Sketches, in_threads, sketch_size
from fedlens.progress import track

_OUTLINE_NEIGHBOURS, _KEYPOINT_NEIGHBOURS = 3, 5


def search(images: pd.DataFrame, family: np.ndarray, sketches: Sketches) -> list[Link]:
    """Links between rows of different `family`. Each row must have its own digest."""
    rows = list(images[["path", "digest", "width", "height"]].itertuples(index=False, name=None))

    @lru_cache(maxsize=512)
    def sketch(number: int) -> np.ndarray:
        return sketches.get(*rows[number])

    outlines = [candidates.outline(sketch(n)) for n in track(range(len(rows)), "Outlining images")]
    alike = candidates.by_outline(np.array(outlines), family, _OUTLINE_NEIGHBOURS)

    of_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, (*_, width, height) in enumerate(rows):
        of_shape[sketch_size(width, height)].append(number)

    @cache
    def overlay(shape: tuple[int, ...]) -> np.ndarray:
        return find_overlay([sketch(n) for n in of_shape[shape][:MOST_IMAGES]])

    def verify(pair: tuple[int, int]) -> Link | None:
        digests, (first, second) = (rows[pair[0]][1], rows[pair[1]][1]), map(sketch, pair)
        clear, size = np.ones_like(first), first.shape[::-1]
        if first.shape == second.shape and len(of_shape[size]) >= FEWEST_IMAGES:
            first, second = (without_overlay(one, overlay(size)) for one in (first, second))
            clear = clear_of(overlay(size))
        if pair in alike and same_frame(first, second, clear):
            return Link(*digests, inliers=None)
        inliers = aligned_inliers(first, second, clear, (keypoints[pair[0]], keypoints[pair[1]]))
        return Link(*digests, inliers) if inliers else None

    with Spool[Keypoints]() as keypoints:
        keypoints.extend(
            in_threads(lambda n: find_keypoints(sketch(n)), range(len(rows)), "Finding keypoints")
        )
        overlapping = candidates.by_keypoints(keypoints, family, _KEYPOINT_NEIGHBOURS)
        verified = in_threads(verify, sorted(alike | overlapping), "Comparing look-alikes")
        return [link for link in verified if link]


FEWEST_IMAGES, MOST_IMAGES = 5, 32
_LEAST_SHARE = 0.3
_LEAST_CONTRAST = 20
_LEAST_CLEAR = 0.15
_BESIDE = np.ones((3, 3), np.uint8)


def find_overlay(sketches: Sequence[np.ndarray]) -> np.ndarray:
    """Find the pixels that stand out from their surroundings in many images of one size."""
    counts = [
        np.sum([cv2.morphologyEx(x, kind, np.ones((7, 7))) > _LEAST_CONTRAST for x in sketches], 0)
        for kind in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
    ]
    # Speckle stands out everywhere at times, so a place must do so far more often than is usual.
    least = max(FEWEST_IMAGES, _LEAST_SHARE * len(sketches))
    shared = [count >= max(least, min(4 * np.median(count) + 4, len(sketches))) for count in counts]
    return cv2.dilate(np.logical_or(*shared).astype(np.uint8), _BESIDE)


def without_overlay(sketch: np.ndarray, overlay: np.ndarray) -> np.ndarray:
    """Filled in from the pixels around."""
    keep = (overlay == 0).astype(np.float32)
    around, weight = (cv2.GaussianBlur(x, (0, 0), 1.5) for x in (sketch * keep, keep))
    return np.where(overlay, (around / weight.clip(1e-6)).round(), sketch).astype(np.uint8)


def clear_of(overlay: np.ndarray) -> np.ndarray:
    """1 where it has no bearing. If it covers all, it is a picture that has many copies."""
    clear = 1 - cv2.dilate(overlay, _BESIDE, iterations=3)
    return clear if clear.mean() > _LEAST_CLEAR else np.ones_like(clear)
