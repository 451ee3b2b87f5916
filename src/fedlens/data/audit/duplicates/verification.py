"""Are two images the same picture? Their fine texture must agree over most of their area.

Matching keypoints are not enough: scans of different patients share captions, rulers and frames.
"""

import cv2
import numpy as np

from fedlens.data.audit.duplicates.keypoints import Keypoints, align

LEAST_INLIERS = 12
SAME_FRAME_AGREEMENT = 0.7
ALIGNED_AGREEMENT = 0.35
LEAST_OVERLAP = 0.25
_TILES = 6
# In grey levels. Flatter tiles, such as a mammogram's background, say nothing either way.
_LEAST_TEXTURE = 0.75


def same_frame(first: np.ndarray, second: np.ndarray) -> bool:
    """Resized, recompressed or mirrored copies. It needs no keypoints, so smooth images work."""
    side = int(np.clip(min(*first.shape, *second.shape), 4 * _TILES, 128)) // _TILES * _TILES
    first, second = (
        cv2.resize(x, (side, side), interpolation=cv2.INTER_AREA) for x in (first, second)
    )
    first, second = _detail(first), _detail(second)
    return any(_agreement(first, x) >= SAME_FRAME_AGREEMENT for x in (second, second[:, ::-1]))


def aligned_inliers(
    first: np.ndarray, second: np.ndarray, first_points: Keypoints, second_points: Keypoints
) -> int:
    """Cropped, shifted, turned or annotated copies: the keypoints that agree, or 0 if no copy."""
    for mirrored in (False, True):
        if found := align(first_points, second_points, mirrored, LEAST_INLIERS):
            transform, inliers = found
            if aligned_agreement(first, second, transform) >= ALIGNED_AGREEMENT:
                return inliers
    return 0


def aligned_agreement(first: np.ndarray, second: np.ndarray, transform: np.ndarray) -> float:
    area_scale = abs(np.linalg.det(transform[:, :2]))
    if not 1 / 25 < area_scale < 25:
        return 0
    if area_scale > 1:  # Compare at the coarser of the two resolutions.
        first, second, transform = second, first, cv2.invertAffineTransform(transform)
        area_scale = 1 / area_scale
    size = first.shape[::-1]
    covered = cv2.warpAffine(np.ones_like(second), transform, size, flags=cv2.INTER_NEAREST)
    left, top, width, height = cv2.boundingRect(covered)
    smaller = min(first.size, second.size * area_scale)
    if covered.sum() < LEAST_OVERLAP * smaller or min(width, height) < 4 * _TILES:
        return 0
    warped = cv2.warpAffine(second, transform, size, borderMode=cv2.BORDER_REPLICATE)
    window = np.s_[top : top + height, left : left + width]
    return _agreement(*((_detail(image) * covered)[window] for image in (first, warped)))


def _detail(image: np.ndarray) -> np.ndarray:
    """Without the anatomy that patients share, or the noise of compression."""
    values = image.astype(np.float32)
    return cv2.GaussianBlur(values, (0, 0), 0.8) - cv2.GaussianBlur(values, (0, 0), 2.5)


def _agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The median, over a grid of tiles, of the correlation in the weaker of two directions.

    One direction alone would let a film's straight edge pass for shared texture.
    """

    height, width = (side // _TILES * _TILES for side in first.shape)

    def by_tile(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values[:height, :width], (_TILES, _TILES), interpolation=cv2.INTER_AREA)

    textured = np.maximum(by_tile(first * first), by_tile(second * second)) > _LEAST_TEXTURE**2
    if textured.sum() < _TILES:
        return 0
    correlations = []
    for dx, dy in ((1, 0), (0, 1)):
        one, other = (cv2.Sobel(image, -1, dx, dy) for image in (first, second))
        power = by_tile(one * one) * by_tile(other * other)
        correlations.append(by_tile(one * other) / np.sqrt(power + 1e-6))
    return float(np.median(np.minimum(*correlations)[textured]))
