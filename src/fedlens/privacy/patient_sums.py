"""A sum over patients, with enough noise that it does not show who is in it.

An exact mean with more numbers than patients lies measurably nearer to each of them than to a
stranger (Homer et al. 2008).
"""

import hashlib

import numpy as np

from fedlens.privacy.keystream import Keystream

SEPARATION = 0.75
"""The most that one patient moves the sum, in deviations of its noise.

No test then finds more than 6% of the patients while it accuses 1% of others.
"""


def noisy_patient_sum(vectors: np.ndarray) -> np.ndarray:
    """Add up one vector of at most unit length for each patient, with Gaussian noise.

    The noise is scaled to the patient who lies furthest from the others' mean. Its key is the exact
    sum, so a run repeats, and only someone who has all the other images can take the noise off.
    """
    total, count = vectors.sum(axis=0, dtype=np.float64), len(vectors)
    others = (total - vectors) / max(count - 1, 1)
    furthest = np.linalg.norm(vectors - others, axis=1).max()
    noise = Keystream(hashlib.sha256(total.tobytes()).digest()).normal(total.shape)
    return total + furthest / SEPARATION * noise


def finite_or_zero(rows: np.ndarray) -> np.ndarray:
    """Set rows with NaN to zero, since an error would tell of that one image."""
    return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows, 0).astype(np.float64)


def clipped(rows: np.ndarray, bound: float) -> np.ndarray:
    rows = finite_or_zero(rows)
    return rows * bound / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), bound)
