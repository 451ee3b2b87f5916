"""Randomness that nobody can predict, and sums with enough of it to hide who is in them."""

import hashlib
import math
import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy.special import ndtri

KEY_BYTES = 32
WORD = np.dtype("<u8")


class Keystream:
    """Randomness that nobody can predict without the key: AES-256 in counter mode.

    PyTorch's generator keeps 32 bits of its seed, few enough to try them all.
    """

    def __init__(self, key: bytes | None = None) -> None:
        """Start from a key. With none, it takes one from the operating system and forgets it."""
        cipher = algorithms.AES256(secrets.token_bytes(KEY_BYTES) if key is None else key)
        self._stream = Cipher(cipher, modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> np.ndarray:
        """Uniform over the 64-bit integers."""
        return np.frombuffer(self._stream.update(bytes(count * WORD.itemsize)), WORD)

    def uniform(self, count: int) -> np.ndarray:
        """Strictly between 0 and 1."""
        return ((self.words(count) >> 12) + 0.5) / 2.0**52

    def below(self, limits: np.ndarray) -> np.ndarray:
        """Return one integer from 0 up to each limit."""
        return (self.words(len(limits)) % limits.astype(WORD)).astype(np.int64)

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return ndtri(self.uniform(math.prod(shape))).reshape(shape)


SEPARATION = 0.75
"""The most that one patient moves the sum, in deviations of its noise.

No test then finds more than 6% of the patients while it accuses 1% of others.
"""


def noisy_patient_sum(vectors: np.ndarray) -> np.ndarray:
    """Add up one vector of at most unit length for each patient, with Gaussian noise.

    The noise is scaled to the patient who lies furthest from the others' mean. Its key is the exact
    sum, so a run repeats, and only someone who has all the other images can take the noise off.

    An exact mean with more numbers than patients lies measurably nearer to each of them than to a
    stranger (Homer et al. 2008).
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
