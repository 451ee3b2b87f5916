"""Features that were computed elsewhere, each packed into a square of pixels without loss.

So they are scanned, cached, pooled and sent to a model as any image is, and the backbone
`features` unpacks them.
"""

from pathlib import Path

import numpy as np

from fedlens.params.model import VECTOR_SIDE

SUFFIX = ".features"
_MARK = b"fedlens:"
_START = len(_MARK) + 4
_SHAPE = (VECTOR_SIDE, VECTOR_SIDE, 3)
MOST_FEATURES = (3 * VECTOR_SIDE**2 - _START) // 4


def write_vector(path: Path, vector: np.ndarray) -> None:
    path.write_bytes(vector.astype("<f4").tobytes())


def width_of(path: Path) -> int:
    return path.stat().st_size // 4


def read_square(path: Path) -> np.ndarray:
    """Return a mark, the number of features, and their bytes again and again."""
    content = path.read_bytes()
    whole = _MARK + (len(content) // 4).to_bytes(4, "little") + content
    return np.resize(np.frombuffer(whole, np.uint8), _SHAPE)


def is_packed(square: np.ndarray) -> bool:
    return square.shape == _SHAPE and square[0].tobytes().startswith(_MARK)


def unpacked(square: np.ndarray) -> np.ndarray:
    """Undo `read_square`. An image has no features."""
    content = square.tobytes()
    width = int.from_bytes(content[len(_MARK) : _START], "little") if is_packed(square) else 0
    return np.frombuffer(content, "<f4", width, _START)
