"""Numbered files that are frames of one video, found by how alike neighbouring numbers are."""

import re
from pathlib import PurePath

import numpy as np
import pandas as pd
from PIL import Image

from fedlens.data.images.scan import Sketches

_FEWEST, _MOST_TESTED, _ROWS_AT_ONCE, _SIDE = 20, 400, 256, 12
# The share of images whose next is among their most alike tenth. It is 0.8 in CVC-ClinicDB's
# videos, and under 0.3 in five public sets of single pictures.
_IN_VIDEOS, _LATER = 0.6, 5
# A video that comes back to a view within this many frames goes on.
_FARTHEST, _ALIKE = 10, 0.02


def video_keys(rows: pd.DataFrame, sketches: Sketches) -> pd.Series:
    """Give each run of frames a key. Images with a patient or a known clip need none."""
    keys = pd.Series(index=rows.index, dtype="str")
    free = rows[rows["patient"].isna() & rows["together"].isna() & ~rows["blank"]]
    paths = free["path"].map(PurePath)
    for _, own in paths.groupby(paths.map(lambda path: str(path.parent))):
        numbered = [at for at, path in own.items() if re.search(r"\d", path.stem)]
        if len(numbered) < _FEWEST:
            continue
        frames = rows.loc[sorted(numbered, key=lambda at: _by_number(own[at].stem))]
        if _are_frames(_thumbnails(frames[:_MOST_TESTED], sketches)):
            runs = frames["digest"].groupby(_runs(_thumbnails(frames, sketches)))
            keys[frames.index] = runs.transform("first").where(runs.transform("size") > 1)
    return keys


def _by_number(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())


def _thumbnails(rows: pd.DataFrame, sketches: Sketches) -> np.ndarray:
    """Return unit vectors, whose products are the images' correlations."""
    named = rows[["path", "digest", "width", "height"]].itertuples(index=False)
    images = (Image.fromarray(sketches.get(*one)).convert("F") for one in named)
    small = np.array([one.resize((_SIDE, _SIDE), Image.Resampling.BOX) for one in images])
    small = small.reshape(len(rows), -1)
    small -= small.mean(axis=1, keepdims=True)
    return small / np.linalg.norm(small, axis=1, keepdims=True).clip(1e-6)


def _are_frames(thumbnails: np.ndarray) -> bool:
    alike = thumbnails @ thumbnails.T
    to_next, far = alike.diagonal(1), alike.diagonal(_LATER)
    np.fill_diagonal(alike, -1)
    is_close = to_next > np.quantile(alike[:-1], 0.9, axis=1)
    # Pictures that are only sorted by kind are as alike at any distance.
    return min(is_close.mean(), (to_next[: len(far)] > far).mean()) > _IN_VIDEOS


def _runs(thumbnails: np.ndarray) -> np.ndarray:
    """Number the runs. One ends where no frame before is much like any soon after."""
    count = len(thumbnails)
    rank, least = max(2, round(_ALIKE * count)), []
    for block in np.split(thumbnails, range(_ROWS_AT_ONCE, count, _ROWS_AT_ONCE)):
        least += np.partition(block @ thumbnails.T, -rank - 2)[:, -rank - 2].tolist()
    goes_on = np.zeros(count, bool)
    for lag in range(1, min(_FARTHEST, count // _FEWEST) + 1):
        alike = (thumbnails[:-lag] * thumbnails[lag:]).sum(axis=1)
        for first in np.flatnonzero(alike > np.minimum(least[:-lag], least[lag:]) + 1e-5):
            goes_on[first + 1 : first + lag + 1] = True
    return (~goes_on).cumsum()
