"""A NIfTI volume's slices, as a radiologist's viewer shows them."""

import gzip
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
# By NIfTI's code for metres and microns. Files that name no unit mean millimetres.
_MILLIMETRES = {1: 1000, 3: 0.001}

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
        unit = _MILLIMETRES.get(int(self._file.header["xyzt_units"]) % 8, 1)
        self.spacing = (
            unit * spacing[[self._across, *np.delete(range(3), self._across)[::-1]]]
        ).tolist()
        """In millimetres, along the axes of `slices_of`."""
        sides, spacing = (np.delete(one, self._across) for one in (sides, spacing))
        self.slice_shape = tuple(sides[::-1].tolist())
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
        slices = self._as_slices(nibabel.apply_orientation(stored, self._directions))
        for number in frames:
            levels = to_8_bits(windowed(slices[number] * proxy.slope + proxy.inter, window))
            image = Image.fromarray(levels).resize(self.size, Image.Resampling.BILINEAR)
            yield number, image.convert("RGB"), window if is_ct else None

    def slices_of(self, mask: "Volume") -> np.ndarray:
        """Return a mask's values on this volume's slices, in whichever order it stores them."""
        proxy, step = mask._file.dataobj, np.linalg.norm(self._file.affine[:3, :3], axis=0).min()
        ours, theirs = (np.take(v._shape, np.argsort(v._directions[:, 0])) for v in (self, mask))
        if np.abs(self._corners() - mask._corners()).max() > step / 2 or (ours != theirs).any():
            raise UnusableImage(
                "its voxels lie elsewhere than its image's; resample it to the image or, if its "
                "header was lost, save it with the image's"
            )
        values = mask._stored()
        if (proxy.slope, proxy.inter) != (1, 0):
            values = values * proxy.slope + proxy.inter
        return self._as_slices(nibabel.apply_orientation(values, mask._directions))

    def levels(self) -> int:
        """Count the different values that it stores."""
        stored = self._stored().ravel("K")
        return len(np.unique(stored[:: 1 + stored.size // _SAMPLED]))

    def as_stored(self, slices: np.ndarray) -> np.ndarray:
        """Return values on its slices in the file's own order and shape."""
        stored = np.empty(self._shape, slices.dtype)
        self._as_slices(nibabel.apply_orientation(stored, self._directions))[:] = slices
        return stored.reshape(self._file.shape, order="F")

    def mask_file(self, slices: np.ndarray) -> bytes:
        """Return a compressed NIfTI file of these labels, with this volume's geometry."""
        mask, header = (
            type(self._file)(self.as_stored(slices), self._file.affine),
            self._file.header,
        )
        mask.set_qform(*header.get_qform(coded=True))
        mask.set_sform(*header.get_sform(coded=True))
        mask.header["xyzt_units"] = header["xyzt_units"]
        return gzip.compress(mask.to_bytes(), mtime=0)

    def _as_slices(self, upright: np.ndarray) -> np.ndarray:
        """Return a view in which the patient's right is left, and the front or the head is up."""
        slices = np.moveaxis(upright, self._across, 0)[:: -1 if self._is_reversed else 1]
        return slices[:, ::-1, ::-1].transpose(0, 2, 1)

    def _corners(self) -> np.ndarray:
        """Return where its corner voxels lie, in an order that does not depend on the storage."""
        ends = np.indices((2, 2, 2)) * (np.array(self._shape) - 1)[:, None, None, None]
        places = nibabel.affines.apply_affine(self._file.affine, np.moveaxis(ends, 0, -1))
        return nibabel.apply_orientation(places, self._directions)

    def _stored(self) -> np.ndarray:
        try:
            return np.asarray(self._file.dataobj.get_unscaled()).reshape(self._shape, order="F")
        except Exception as error:  # Each of gzip, zlib and nibabel has its own.
            raise UnusableImage("it is cut short or damaged; replace or remove it") from error
