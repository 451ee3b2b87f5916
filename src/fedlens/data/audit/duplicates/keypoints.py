"""SIFT keypoints, and the alignment of two images by them."""

from typing import NamedTuple

import cv2
import numpy as np

MOST_KEYPOINTS = 300
_RATIO = 0.8
_TOLERANCE_PX = 3.0

# SIFT's 4 x 4 x 8 bins, as the mirror image would fill them.
_MIRROR_BINS = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()


class Keypoints(NamedTuple):
    points: np.ndarray
    descriptors: np.ndarray

    def unit_descriptors(self, mirrored: bool = False) -> np.ndarray:
        """RootSIFT (Arandjelovic and Zisserman 2012): unit vectors, compared by their product."""
        values = self.descriptors[:, _MIRROR_BINS if mirrored else slice(None)].astype(np.float32)
        return np.sqrt(values / values.sum(axis=1, keepdims=True).clip(1))


def find_keypoints(sketch: np.ndarray) -> Keypoints:
    # A low contrast threshold: mammograms and ultrasound have few strong corners.
    sift = cv2.SIFT.create(MOST_KEYPOINTS, contrastThreshold=0.02)
    found, descriptors = sift.detectAndCompute(sketch, None)
    if not found:
        return Keypoints(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.uint8))
    return Keypoints(np.array([k.pt for k in found], np.float32), descriptors.astype(np.uint8))


def align(
    first: Keypoints, second: Keypoints, mirrored: bool, least: int
) -> tuple[np.ndarray, int] | None:
    """The affine map from the second image onto the first, if `least` keypoints agree on it."""
    if min(len(first.points), len(second.points)) < least:
        return None
    similarity = first.unit_descriptors() @ second.unit_descriptors(mirrored).T
    rows, nearest = np.arange(len(similarity)), similarity.argmax(axis=1)
    best = similarity[rows, nearest]
    mutual = best == similarity.max(axis=0)[nearest]
    similarity[rows, nearest] = -1
    good = mutual & (1 - best < _RATIO**2 * (1 - similarity.max(axis=1)))
    if good.sum() < least:
        return None
    # SIFT repeats a point for each of its orientations.
    matches = np.unique(np.hstack([second.points[nearest[good]], first.points[good]]), axis=0)
    if len(matches) < least:
        return None
    transform, inliers = cv2.estimateAffine2D(
        matches[:, :2].copy(), matches[:, 2:].copy(), ransacReprojThreshold=_TOLERANCE_PX
    )
    if transform is None or inliers.sum() < least:
        return None
    return transform, int(inliers.sum())
