"""Randomness as a function of named inputs, so that no draw depends on an earlier one."""

import hashlib
import json

import numpy as np


def derive_seed(*inputs: int | str) -> int:
    """A 63-bit seed from, typically, (seed, site, round, purpose)."""
    digest = hashlib.sha256(json.dumps(inputs).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generator(*inputs: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*inputs))
