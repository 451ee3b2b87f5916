"""Updates in a few bits for each number, rounded at random so that their mean stays right."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedlens.models.checkpoint import Arrays

BLOCK = 256
"""Numbers that share one range. With a range for a whole layer, one outlier would coarsen it."""
_CODES, _RANGES = "codes/", "ranges/"


def quantize(arrays: Arrays, exact: Collection[str], bits: int, rng: np.random.Generator) -> Arrays:
    """Arrays under a block's size stay as they are, since they would not get smaller."""
    sent = {}
    for key, array in arrays.items():
        if key in exact or array.size < BLOCK:
            sent[key] = array
            continue
        flat = array.ravel().astype(np.float32)
        blocks = np.pad(flat, (0, -len(flat) % BLOCK), mode="edge").reshape(-1, BLOCK)
        low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
        top = 2**bits - 1
        levels = (blocks - low) / np.where(high > low, high - low, 1) * top
        codes = (levels + rng.random(blocks.shape, np.float32)).clip(0, top).astype(np.uint8)
        planes = [np.packbits(codes >> bit & 1, axis=1) for bit in range(bits)]
        sent |= {_CODES + key: np.stack(planes), _RANGES + key: np.hstack([low, high])}
    return sent


def count_numbers(shapes: Mapping[str, Sequence[int]]) -> int:
    """Count the numbers in arrays of these shapes, however many of them share a byte."""
    return sum(
        shape[1] * BLOCK if key.startswith(_CODES) else math.prod(shape)
        for key, shape in shapes.items()
    )


def dequantize(sent: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Whatever does not fit `shapes` is left as it came, for the caller to refuse."""
    arrays = dict(sent)
    for key, shape in shapes.items():
        planes, ranges = sent.get(_CODES + key), sent.get(_RANGES + key)
        size = math.prod(shape)
        blocks = math.ceil(size / BLOCK)
        if planes is None or ranges is None or planes.dtype != np.uint8:
            continue
        fits = planes.shape[1:] == (blocks, BLOCK // 8) and ranges.shape == (blocks, 2)
        if fits and 1 <= len(planes) <= 8:
            codes = sum(np.unpackbits(plane, axis=1) << bit for bit, plane in enumerate(planes))
            low, high = np.hsplit(ranges, 2)
            values = low + codes * ((high - low) / (2 ** len(planes) - 1))
            arrays[key] = values.ravel()[:size].reshape(shape)
            del arrays[_CODES + key], arrays[_RANGES + key]
    return arrays
