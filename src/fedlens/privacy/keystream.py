"""Randomness that nobody can predict without the key: AES-256 in counter mode.

PyTorch's generator keeps 32 bits of its seed, few enough to try them all.
"""

import math
import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy.special import ndtri

KEY_BYTES = 32
WORD = np.dtype("<u8")


class Keystream:
    def __init__(self, key: bytes | None = None) -> None:
        """With no key, it takes one from the operating system and forgets it."""
        cipher = algorithms.AES256(secrets.token_bytes(KEY_BYTES) if key is None else key)
        self._stream = Cipher(cipher, modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> np.ndarray:
        """Uniform over the 64-bit integers."""
        return np.frombuffer(self._stream.update(bytes(count * WORD.itemsize)), WORD)

    def uniform(self, count: int) -> np.ndarray:
        """Strictly between 0 and 1."""
        return ((self.words(count) >> 12) + 0.5) / 2.0**52

    def below(self, limits: np.ndarray) -> np.ndarray:
        """One integer from 0 up to each limit."""
        return (self.words(len(limits)) % limits.astype(WORD)).astype(np.int64)

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return ndtri(self.uniform(math.prod(shape))).reshape(shape)
