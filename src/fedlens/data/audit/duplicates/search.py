"""Finding the near duplicates among a manifest's rows."""

from functools import lru_cache

import numpy as np
import pandas as pd

from fedlens.data.audit.duplicates import THOROUGH_UP_TO, Link, candidates
from fedlens.data.audit.duplicates.keypoints import Keypoints, find_keypoints
from fedlens.data.audit.duplicates.verification import aligned_inliers, same_frame
from fedlens.data.images.scan import Sketches, in_threads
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
    keypoints: list[Keypoints] = []
    overlapping: candidates.Pairs = set()
    if len(rows) <= THOROUGH_UP_TO:
        keypoints = list(
            in_threads(lambda n: find_keypoints(sketch(n)), range(len(rows)), "Finding keypoints")
        )
        overlapping = candidates.by_keypoints(keypoints, family, _KEYPOINT_NEIGHBOURS)

    def verify(pair: tuple[int, int]) -> Link | None:
        first, second = pair
        digests, both = (rows[first][1], rows[second][1]), (sketch(first), sketch(second))
        if pair in alike and same_frame(*both):
            return Link(*digests, inliers=None)
        inliers = aligned_inliers(*both, keypoints[first], keypoints[second]) if keypoints else 0
        return Link(*digests, inliers) if inliers else None

    verified = in_threads(verify, sorted(alike | overlapping), "Comparing look-alikes")
    return [link for link in verified if link]
