"""Arrays as fixed-point numbers modulo 2^64, and the masks that hide them."""

import numpy as np

from fedlens.errors import FederationError
from fedlens.models.checkpoint import Arrays, prefixed, under
from fedlens.privacy.noise import WORD, Keystream

REST = "rounded off"
_WORDS_AT_ONCE = 2**15  # A part that stays in the processor's cache.


def whole_keys(arrays: Arrays) -> list[str]:
    """Counts need no digits after the point, and BatchNorm's can be large."""
    return sorted(key for key, array in arrays.items() if array.dtype.kind != "f")


def with_rests(arrays: Arrays, fraction_bits: int) -> Arrays:
    """Add, beside each array, what encoding will round off it, in units of the last digit."""
    scaled = {key: np.asarray(a, np.float64) * 2.0**fraction_bits for key, a in arrays.items()}
    return arrays | prefixed(REST, {key: np.asarray(a - np.rint(a)) for key, a in scaled.items()})


def encode(arrays: Arrays, fraction_bits: int, sites: int) -> Arrays:
    """Encode arrays as fixed-point words.

    Each site keeps within its part of the range, so that no sum can wrap around.
    """
    encoded, whole = {}, set(whole_keys(arrays))
    for key, array in arrays.items():
        scale = 1 if key in whole else 2.0**fraction_bits
        largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        if not largest < (limit := (2**63 - 2**12) / sites / scale):
            raise FederationError(
                f"'{key}' holds NaN or a value beyond ±{limit:.3g}, the range of a secure sum over "
                f"{sites} sites. Lower train.lr or privacy.secure_aggregation.fraction_bits."
            )
        fixed = array if key in whole else np.rint(np.multiply(array, scale, dtype=np.float64))
        encoded[key] = np.array(fixed, "<i8", order="C").view(WORD)
    return encoded


def decode(total: Arrays, fraction_bits: int, whole: list[str]) -> Arrays:
    unit = 2.0**-fraction_bits
    values = {key: w.view("<i8") * (1.0 if key in whole else unit) for key, w in total.items()}
    for key, rest in under(REST, values).items():
        values[key] = values[key] + rest * unit
    return {key: np.asarray(a) for key, a in values.items() if not key.startswith(f"{REST}/")}


def add_mask(encoded: Arrays, key: bytes, negative: bool = False) -> None:
    """Add or subtract the mask of a key, in place."""
    stream, operation = Keystream(key), np.subtract if negative else np.add
    for name in sorted(encoded):
        words = encoded[name].reshape(-1, copy=False)
        for start in range(0, len(words), _WORDS_AT_ONCE):
            part = words[start : start + _WORDS_AT_ONCE]
            operation(part, stream.words(len(part)), out=part)
