"""Randomness as a function of named inputs, so that no draw depends on an earlier one."""

import hashlib
import json

import numpy as np


def derive_key(*inputs: int | str) -> bytes:
    """32 bytes from, typically, (seed, site, round, purpose). They are no secret."""
    return hashlib.sha256(json.dumps(inputs).encode()).digest()


def derive_seed(*inputs: int | str) -> int:
    """Return a 63-bit seed."""
    return int.from_bytes(derive_key(*inputs)[:8]) >> 1


def generator(*inputs: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*inputs))
