"""Are two images the same picture? Their fine texture must agree over most of their area.

Matching keypoints are not enough: scans of different patients share captions, rulers and frames.
Nor are strong edges, such as the rim of a fundus photo: the faint texture within must agree too.
"""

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
    points, descriptors = sift.detectAndCompute(sketch, None)
    if not points:
        return Keypoints(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.uint8))
    return Keypoints(np.array([k.pt for k in points], np.float32), descriptors.astype(np.uint8))


def align(
    first: Keypoints, second: Keypoints, mirrored: bool, least: int
) -> tuple[np.ndarray, int] | None:
    """Fit an affine map from the second image onto the first, if `least` keypoints agree."""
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


LEAST_INLIERS = 12
SAME_FRAME_AGREEMENT = 0.7
ALIGNED_AGREEMENT = 0.35
LEAST_OVERLAP = 0.25
_TILES = 6
# In grey levels. Flatter tiles, such as a mammogram's background, say nothing either way.
_LEAST_TEXTURE = 0.75
# For the part of the picture that agrees least, in the same frame and after aligning.
SAME_FRAME_INNER, ALIGNED_INNER = 0.45, 0.1
# Thumbnails of different patients are alike by chance, so they must be all but equal.
_THUMBNAIL_SIDE, _THUMBNAIL_INNER = 48, 0.97
_WEAKEST_SHARE = 0.25
_LEAST_SLOPE = 0.05
_RIM_PX, _GROUND_LEVELS = 5, 8


def same_frame(first: np.ndarray, second: np.ndarray, clear: np.ndarray) -> bool:
    """Resized, recompressed or mirrored copies. It needs no keypoints, so smooth images work.

    `clear` is 0 where the first has an overlay.
    """
    side = int(np.clip(min(*first.shape, *second.shape), 4 * _TILES, 128)) // _TILES * _TILES
    first, second, clear = (
        cv2.resize(x, (side, side), interpolation=cv2.INTER_AREA) for x in (first, second, clear)
    )
    least = SAME_FRAME_INNER if side >= _THUMBNAIL_SIDE else _THUMBNAIL_INNER
    return any(
        _agreement(_detail(first), _detail(other)) >= SAME_FRAME_AGREEMENT
        and _inner_agreement(first, other, clear) >= least
        for other in (second, cv2.flip(second, 1))
    )


def aligned_inliers(
    first: np.ndarray, second: np.ndarray, clear: np.ndarray, points: tuple[Keypoints, Keypoints]
) -> int:
    """Cropped, shifted, turned or annotated copies: the keypoints that agree, or 0 if no copy."""
    for mirrored in (False, True):
        if alignment := align(*points, mirrored, LEAST_INLIERS):
            transform, inliers = alignment
            if aligned_agreement(first, second, clear, transform) >= ALIGNED_AGREEMENT:
                return inliers
    return 0


def aligned_agreement(
    first: np.ndarray, second: np.ndarray, clear: np.ndarray, transform: np.ndarray
) -> float:
    area_scale = abs(np.linalg.det(transform[:, :2]))
    if not 1 / 25 < area_scale < 25:
        return 0
    if area_scale > 1:  # Compare at the coarser of the two resolutions.
        first, second, transform = second, first, cv2.invertAffineTransform(transform)
        area_scale = 1 / area_scale
        clear = cv2.resize(clear, first.shape[::-1], interpolation=cv2.INTER_NEAREST)
    size = first.shape[::-1]
    covered = cv2.warpAffine(np.ones_like(second), transform, size, flags=cv2.INTER_NEAREST)
    left, top, width, height = cv2.boundingRect(covered)
    smaller = min(first.size, second.size * area_scale)
    if covered.sum() < LEAST_OVERLAP * smaller or min(width, height) < 4 * _TILES:
        return 0
    warped = cv2.warpAffine(second, transform, size, borderMode=cv2.BORDER_REPLICATE)
    window = np.s_[top : top + height, left : left + width]
    if _inner_agreement(first[window], warped[window], (covered * clear)[window]) < ALIGNED_INNER:
        return 0
    return _agreement(*((_detail(image) * covered)[window] for image in (first, warped)))


def _detail(image: np.ndarray) -> np.ndarray:
    """Return the image without the anatomy that patients share, or the noise of compression."""
    values = image.astype(np.float32)
    return cv2.GaussianBlur(values, (0, 0), 0.8) - cv2.GaussianBlur(values, (0, 0), 2.5)


def _agreement(first: np.ndarray, second: np.ndarray) -> float:
    """Return the median, over a grid of tiles, of the correlation in the weaker of two directions.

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


def _inner_agreement(first: np.ndarray, second: np.ndarray, covered: np.ndarray) -> float:
    """Return the local correlation that all but the weakest share of the picture reaches.

    Each place counts by its area and not by its contrast, so that an overlay cannot outvote the
    anatomy under it.
    """
    one, other = (np.dstack(np.gradient(_detail(image))) for image in (first, second))

    def local(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur((left * right).sum(axis=2), (0, 0), 2)

    powers = local(one, one), local(other, other)
    inside = (covered > 0) & ~_near_ground(first) & ~_near_ground(second)
    inside &= np.minimum(*powers) > _LEAST_SLOPE**2
    if inside.mean() < 0.05:
        return 0
    correlation = local(one, other)[inside] / np.sqrt(powers[0] * powers[1])[inside]
    return float(np.quantile(correlation, _WEAKEST_SHARE))


def _near_ground(image: np.ndarray) -> np.ndarray:
    """Return the plain black or white around a field of view, and its rim."""
    near = np.zeros(image.shape, np.uint8)
    for plain in (image <= _GROUND_LEVELS, image >= 255 - _GROUND_LEVELS):
        _, parts = cv2.connectedComponents(plain.astype(np.uint8), connectivity=4)
        at_border = np.concatenate([parts[0], parts[-1], parts[:, 0], parts[:, -1]])
        near |= plain & np.isin(parts, np.unique(at_border))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _RIM_PX + 1,) * 2)
    return cv2.dilate(near, disc) > 0
