"""Finding the near duplicates among a manifest's rows."""

from collections import defaultdict
from functools import cache, lru_cache

import numpy as np
import pandas as pd

from fedlens.data.audit.duplicates import Link, candidates, overlays
from fedlens.data.audit.duplicates.keypoints import Keypoints, find_keypoints
from fedlens.data.audit.duplicates.spool import Spool
from fedlens.data.audit.duplicates.verification import aligned_inliers, same_frame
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
        return overlays.find_overlay([sketch(n) for n in of_shape[shape][: overlays.MOST_IMAGES]])

    def verify(pair: tuple[int, int]) -> Link | None:
        digests, (first, second) = (rows[pair[0]][1], rows[pair[1]][1]), map(sketch, pair)
        clear, size = np.ones_like(first), first.shape[::-1]
        if first.shape == second.shape and len(of_shape[size]) >= overlays.FEWEST_IMAGES:
            first, second = (overlays.without(one, overlay(size)) for one in (first, second))
            clear = overlays.clear_of(overlay(size))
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
