"""A NIfTI volume's slices, as a radiologist's viewer shows them."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import nibabel
import numpy as np
from PIL import Image

from fedlens.data.images.formats import UnusableImage, require_pixel_limit
from fedlens.data.images.intensity import CT_WINDOW, Window, to_8_bits, value_range, windowed

MOST_BYTES = 2**30
_AXIAL, _THICKER = 2, 1.5
# Only CT has air, at about -1000. Without it, the values have no fixed unit.
_AIR, _SHARE_OF_AIR = (-1100, -900), 0.002
_SAMPLED = 2**21

# It reports each field of a header that it mends.
logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)


class Volume:
    format = "NIfTI"

    def __init__(self, path: Path) -> None:
        try:
            self._file = cast(Any, nibabel.load(path))
            shape, directions = self._file.shape, nibabel.io_orientation(self._file.affine)
        except Exception as error:  # It fails in many ways on a damaged header.
            raise UnusableImage("it is damaged, or no NIfTI file; replace or remove it") from error
        if (volumes := math.prod(shape[3:])) != 1:
            raise UnusableImage(f"it holds {volumes} volumes; save the one that you want by itself")
        if (kind := self._file.get_data_dtype()).kind not in "iuf" or np.isnan(directions).any():
            raise UnusableImage("it has colours or no orientation; save it as a plain grey volume")
        if math.prod(shape) * kind.itemsize > MOST_BYTES:
            raise UnusableImage(f"it is over the limit of {MOST_BYTES // 2**30} GB; crop it")
        self._shape, self._directions = (*shape, 1, 1)[:3], directions
        axes = np.argsort(directions[:, 0])  # The stored ones that run right, forwards and up.
        spacing = np.linalg.norm(self._file.affine[:3, :3], axis=0)[axes]
        sides = np.array(self._shape)[axes]
        # The plane that was scanned has the thick slices.
        is_thick = spacing.max() > _THICKER * np.median(spacing)
        self._across = int(
            sides.argmin() if sides.min() == 1 else spacing.argmax() if is_thick else _AXIAL
        )
        self._is_reversed = directions[axes[self._across], 1] < 0
        sides, spacing = (np.delete(one, self._across) for one in (sides, spacing))
        width, height = np.rint(sides * spacing / spacing.min()).astype(int).tolist()
        require_pixel_limit(width, height)
        self.size, self.frames = (width, height), self._shape[axes[self._across]]

    def read(
        self, frames: Sequence[int], window: Window | None
    ) -> Iterator[tuple[int, Image.Image, Window | None]]:
        """Yield these slices, numbered as in the file, all in one window.

        That is given too for CT, whose units are fixed.
        """
        stored, proxy = self._stored(), self._file.dataobj
        sample = stored.ravel("K")[:: 1 + stored.size // _SAMPLED] * proxy.slope + proxy.inter
        is_ct = ((sample > _AIR[0]) & (sample < _AIR[1])).mean() > _SHARE_OF_AIR
        window = window or (CT_WINDOW if is_ct else value_range(sample))
        upright = nibabel.apply_orientation(stored, self._directions)
        for number in frames:
            place = self.frames - 1 - number if self._is_reversed else number
            # The patient's right is on the left, and the front or the head is up.
            values = np.moveaxis(upright, self._across, 0)[place][::-1, ::-1].T
            levels = to_8_bits(windowed(values * proxy.slope + proxy.inter, window))
            image = Image.fromarray(levels).resize(self.size, Image.Resampling.BILINEAR)
            yield number, image.convert("RGB"), window if is_ct else None

    def _stored(self) -> np.ndarray:
        try:
            return np.asarray(self._file.dataobj.get_unscaled()).reshape(self._shape, order="F")
        except Exception as error:  # Each of gzip, zlib and nibabel has its own.
            raise UnusableImage("it is cut short or damaged; replace or remove it") from error
