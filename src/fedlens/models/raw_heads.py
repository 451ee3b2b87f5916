"""Linear heads that act on the features as the backbone gives them.

A head trains on standardised features. Their exact mean and scale would tell who trained, so a
stored head has them multiplied into its weights, which gives the same logits.
"""

import numpy as np

from fedlens.models.checkpoint import FEATURE_MEAN, FEATURE_SCALE, HEAD_BIAS, HEAD_WEIGHT, Arrays

HEAD_KEYS = (HEAD_WEIGHT, HEAD_BIAS, FEATURE_MEAN, FEATURE_SCALE)
RegressionBatch = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Head inputs, one-hot labels and image weights."""


def raw_head(arrays: Arrays) -> np.ndarray:
    """Return a model's head as (width + 1, classes), without its standardisation."""
    weights = arrays[HEAD_WEIGHT].T.astype(np.float64) / arrays[FEATURE_SCALE][:, None]
    return np.vstack([weights, arrays[HEAD_BIAS] - arrays[FEATURE_MEAN] @ weights])


def is_standardized(arrays: Arrays) -> bool:
    """Return whether these arrays hold a mean or a scale of features."""
    mean, scale = arrays.get(FEATURE_MEAN, 0), arrays.get(FEATURE_SCALE, 1)
    return bool(np.any(mean) or np.any(scale != 1))


def with_raw_head(own: Arrays, shared: Arrays | None = None) -> Arrays:
    """Take the standardisation into any linear head in `own`, which may overlay `shared`."""
    whole = (shared or {}) | own
    if own.keys().isdisjoint(HEAD_KEYS) or HEAD_WEIGHT not in whole:
        return own
    head = raw_head(whole).astype(np.float32)
    plain = (head[:-1].T, head[-1], np.zeros_like(head[:-1, 0]), np.ones_like(head[:-1, 0]))
    return own | dict(zip(HEAD_KEYS, plain, strict=True))


def head_arrays(head: np.ndarray) -> Arrays:
    """Return a layer's arrays from (width + 1, classes), whose last row is the bias."""
    return {
        HEAD_WEIGHT: head[:-1].T.astype(np.float32, order="C"),
        HEAD_BIAS: head[-1].astype(np.float32),
    }


def head_inputs(features: np.ndarray, arrays: Arrays) -> np.ndarray:
    """Return features as the head's weights meet them, with a 1 for its bias."""
    standardized = (features.astype(np.float64) - arrays[FEATURE_MEAN]) / arrays[FEATURE_SCALE]
    return np.column_stack([standardized, np.ones(len(features))])
