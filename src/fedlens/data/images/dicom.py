"""A DICOM file as a viewer shows it, and the header fields that label sheets join on."""

import logging
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from scipy.special import expit

from fedlens.data.images.formats import (
    DOSE_PAGE,
    SCOUT,
    SCREEN_CAPTURE,
    NotAnImage,
    UnusableImage,
    choose_frame,
    require_gpl_decoder,
    require_pixel_limit,
)
from fedlens.data.images.intensity import Window, to_8_bits, value_range, windowed

_FIELDS = {
    "patient": ("PatientID",),
    "accession": ("AccessionNumber",),
    "study": ("StudyInstanceUID",),
    "laterality": ("ImageLaterality", "Laterality"),
}
# Reports, presentation states, documents, segmentations, dose grids and DICOMDIR. Some have pixels.
_OTHER_CLASSES = (
    *(f"1.2.840.10008.5.1.4.1.1.{number}." for number in (88, 11, 104, 66, "481.2")),
    "1.2.840.10008.1.3.10.",
)
_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# Each gives a pixel's height, then its width.
_SPACINGS = ("PixelAspectRatio", "PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
_SCOUT = re.compile(r"scout|topogram|surview|scanogram|locali[sz]er|^survey", re.IGNORECASE)
_DOSE_PAGE = re.compile(
    r"dose[ _]?(report|record|info|summary|sheet|page)|patient[ _]protocol", re.IGNORECASE
)
_SLICED = ("CT", "MR", "PT")

# Real headers break the standard's rules for values all the time, with no harm to the pixels.
warnings.filterwarnings("ignore", module=r"pydicom\.valuerep")
# It logs the failure of one plug-in, with a traceback, even when the next decodes the image.
logging.getLogger("pydicom.pixels.decoders.base").setLevel(logging.CRITICAL)


def open_dicom(path: Path) -> pydicom.Dataset:
    """Return the header of an object that holds an image.

    Its pixels are read when they are used.
    """
    dataset = pydicom.dcmread(path, force=True, defer_size="64 KB")
    kind = pydicom.uid.UID(
        dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or ""
    )
    if f"{kind}.".startswith(_OTHER_CLASSES):
        raise NotAnImage(f"it is a DICOM object that is no image ({kind.name})")
    if not any(keyword in dataset for keyword in _PIXEL_DATA):
        if kind and ("Image" not in kind.name or _is_whole_header(dataset, path)):
            raise NotAnImage(f"it is a DICOM object with no pixels ({kind.name})")
        raise UnusableImage("it is cut short before its pixels; replace or remove it")
    require_pixel_limit(dataset.Columns, dataset.Rows)
    return dataset


def _is_whole_header(dataset: pydicom.Dataset, path: Path) -> bool:
    """Return whether the file ends where its last element does."""
    last = dataset.get_item(max(dataset.keys()), keep_deferred=True) if len(dataset) else None
    return isinstance(last, RawDataElement) and last.value_tell + last.length == path.stat().st_size


def header_of(dataset: pydicom.Dataset) -> dict[str, str]:
    """Read the fields that label sheets join on, and the `role` of an ancillary picture."""
    role = _role(dataset)
    return (
        ({"role": role} if role else {})
        | _place_in_series(dataset)
        | {
            name: value
            for name, keywords in _FIELDS.items()
            for keyword in reversed(keywords)
            if (value := str(dataset.get(keyword) or "").strip())
        }
    )


def _place_in_series(dataset: pydicom.Dataset) -> dict[str, str]:
    """Return the `series` of a slice of CT, MR or PET, and its `position` along that."""
    series = str(dataset.get("SeriesInstanceUID") or "")
    if not series or dataset.get("Modality") not in _SLICED:
        return {}
    plane, corner = dataset.get("ImageOrientationPatient"), dataset.get("ImagePositionPatient")
    if (
        isinstance(plane, MultiValue)
        and isinstance(corner, MultiValue)
        and len(plane) == 2 * len(corner) == 6
    ):
        position = np.cross(*np.array(plane, float).reshape(2, 3)) @ np.array(corner, float)
    else:
        position = dataset.get("InstanceNumber") or 0
    return {"series": series, "position": str(float(position))}


def _role(dataset: pydicom.Dataset) -> str | None:
    """Name what a picture is, if a study has it beside the images that were ordered."""
    kind, series = str(dataset.get("ImageType")).upper(), str(dataset.get("SeriesDescription"))
    modality = dataset.get("Modality")
    if "LOCALIZER" in kind or (modality in _SLICED and _SCOUT.search(series)):
        return SCOUT
    if _DOSE_PAGE.search(f"{kind} {series}"):
        return DOSE_PAGE
    is_capture = f"{dataset.get('SOPClassUID')}.".startswith(
        f"{pydicom.uid.SecondaryCaptureImageStorage}."
    )
    if re.search("SCREEN.?(SAVE|SHOT)", kind) or (
        is_capture and modality in (*_SLICED, "OT", "DOC")
    ):
        return SCREEN_CAPTURE
    return None


def frame_count(dataset: pydicom.Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def read_pixels(
    dataset: pydicom.Dataset, frame: int | str | None, window: Window | None
) -> tuple[np.ndarray, Window | None]:
    """Read uint8 pixels, grey or RGB. `window` is for a grey image that has none of its own.

    The window that such an image got is returned for CT alone, since only its units are fixed.
    """
    index = choose_frame(frame_count(dataset), frame)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        syntax = (
            pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        )
        dataset.file_meta.TransferSyntaxUID = syntax
    if (
        dataset.file_meta.TransferSyntaxUID == pydicom.uid.JPEGExtended12Bit
        and dataset.BitsStored > 8
    ):
        require_gpl_decoder("libjpeg", "a DICOM image in 12-bit JPEG")
    # From a whole file, pydicom reads just one frame, and not all of a long clip.
    is_long = (
        frame_count(dataset) > 1
        and dataset.preamble
        and not dataset.file_meta.TransferSyntaxUID.is_deflated
    )
    stored = pixels.pixel_array(str(dataset.filename) if is_long else dataset, index=index)
    shown, window = _display(stored, dataset, index, window)
    return to_8_bits(shown), window if dataset.get("Modality") == "CT" else None


def shown_size(dataset: pydicom.Dataset) -> tuple[int, int]:
    """Return the width and height with square pixels. One side grows, so that no detail is lost."""
    measures = _of_frame(dataset, 0, "PixelMeasuresSequence")
    spacings = (source.get(keyword) for keyword in _SPACINGS for source in (dataset, measures))
    pairs = (
        pair for pair in spacings if isinstance(pair, MultiValue) and len(pair) == 2 and all(pair)
    )
    tall = next((ratio for high, wide in pairs if (ratio := abs(high / wide)) != 1), 1)
    size = round(dataset.Columns * max(1, 1 / tall)), round(dataset.Rows * max(1, tall))
    require_pixel_limit(*size)
    return size


def size_in_millimetres(dataset: pydicom.Dataset) -> tuple[float, float] | None:
    """Return the image's height and width, if it states the spacing of its pixels."""
    measures = _of_frame(dataset, 0, "PixelMeasuresSequence")
    for pair in (source.get("PixelSpacing") for source in (dataset, measures)):
        if isinstance(pair, MultiValue) and len(pair) == 2 and all(pair):
            return abs(pair[0]) * dataset.Rows, abs(pair[1]) * dataset.Columns
    return None


def _display(
    stored: np.ndarray, dataset: pydicom.Dataset, index: int, window: Window | None
) -> tuple[np.ndarray, Window | None]:
    photometric = dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        coloured = pixels.apply_color_lut(stored, dataset)[..., :3]
        return coloured / (255 if coloured.max() <= 255 else 65535), None
    if stored.ndim == 3:
        return stored / (2**dataset.BitsStored - 1), None
    padding = _padding(stored, dataset)
    shown, window = _grey_levels(stored, padding, dataset, index, window)
    shown = np.nan_to_num(shown).clip(0, 1)
    if tables := dataset.get("PresentationLUTSequence"):
        entries, _, depth = _table(tables[0], dataset)
        shown = entries[(shown * (len(entries) - 1)).round().astype(int)] / (2**depth - 1)
    # Where both are there, they describe one inversion.
    elif photometric == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        shown = 1 - shown
    return np.where(padding, 0, shown), window


def _grey_levels(
    stored: np.ndarray,
    padding: np.ndarray,
    dataset: pydicom.Dataset,
    index: int,
    window: Window | None,
) -> tuple[np.ndarray, Window | None]:
    rescale = _of_frame(dataset, index, "PixelValueTransformationSequence")
    if tables := rescale.get("ModalityLUTSequence"):
        values = _look_up(stored, *_table(tables[0], dataset)[:2]).astype(np.float32)
    else:
        slope, intercept = rescale.get("RescaleSlope") or 1, rescale.get("RescaleIntercept") or 0
        values = stored.astype(np.float32) * float(slope) + float(intercept)
    voi = _of_frame(dataset, index, "FrameVOILUTSequence")
    if voi.get("WindowCenter") is not None and (_first(voi.get("WindowWidth")) or 0) > 0:
        return _window(values, voi), None
    if tables := voi.get("VOILUTSequence"):
        entries, first, depth = _table(tables[0], dataset)
        return _look_up(np.nan_to_num(values).round(), entries, first) / (2**depth - 1), None
    is_8_bit = dataset.get("BitsStored") == 8 and not dataset.PixelRepresentation
    if is_8_bit and np.array_equal(values, stored):
        return values / 255, None
    window = window or value_range(values[~padding])
    return windowed(values, window), window


def _padding(stored: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    """Find the pixels that lie outside the picture, or that are not a number."""
    kind = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    limits = [dataset.get(f"{kind}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if limits[0] is None:
        return np.isnan(stored)
    # Writers mix up signed and unsigned here, so the bits are read as the pixels' are.
    ends = np.array([limit for limit in limits if limit is not None]).astype(stored.dtype)
    return np.isnan(stored) | ((stored >= ends.min()) & (stored <= ends.max()))


def _table(item: pydicom.Dataset, dataset: pydicom.Dataset) -> tuple[np.ndarray, int, int]:
    """Return the entries, the first value that is mapped, and the bits of an entry.

    pydicom's own look-up wraps its index at 256 when the entries have 8 bits.
    """
    count, first, depth = item.LUTDescriptor
    count, data = count % 2**16 or 2**16, item.LUTData
    if isinstance(data, bytes):
        order = ">" if dataset.original_encoding[1] is False else "<"
        entries = np.frombuffer(data, f"{order}u2")
    else:
        entries = np.array(data, "u2", ndmin=1)
    if len(entries) < count:  # Two entries of 8 bits in each word.
        entries = entries.astype("<u2").view("u1")
    return entries[:count], first, max(depth, int(entries.max()).bit_length())


def _look_up(values: np.ndarray, entries: np.ndarray, first: int) -> np.ndarray:
    if first >= 2**15 and values.max() < first:  # A negative one, stored without its sign.
        first -= 2**16
    return entries.take(values.astype(np.int64) - first, mode="clip")


def _of_frame(dataset: pydicom.Dataset, index: int, sequence: str) -> pydicom.Dataset:
    """Enhanced multi-frame objects keep the rescale and window in functional groups."""
    groups = [
        *(dataset.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1],
        *(dataset.get("SharedFunctionalGroupsSequence") or []),
    ]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), dataset)


def _window(values: np.ndarray, window: pydicom.Dataset) -> np.ndarray:
    """Apply one of the three window functions of DICOM PS3.3 C.11.2, onto [0, 1]."""
    centre, width = float(_first(window.WindowCenter)), float(_first(window.WindowWidth))
    function = window.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return expit(4 * (values - centre) / width)
    if function == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    return (values - centre) / width + 0.5


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, MultiValue) else value
