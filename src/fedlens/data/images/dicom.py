"""A DICOM file as a viewer shows it, and the header fields that label sheets join on."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels
from pydicom.multival import MultiValue
from scipy.special import expit

from fedlens.data.images.formats import NotAnImage, UnusableImage, choose_frame, require_pixel_limit

_FIELDS = {
    "patient": ("PatientID",),
    "accession": ("AccessionNumber",),
    "study": ("StudyInstanceUID",),
    "laterality": ("ImageLaterality", "Laterality"),
}
# Structured reports, presentation states, encapsulated documents and DICOMDIR.
_DOCUMENT_CLASSES = (
    *(f"1.2.840.10008.5.1.4.1.1.{number}." for number in (88, 11, 104)),
    "1.2.840.10008.1.3.10",
)

# Real headers break the standard's rules for values all the time, with no harm to the pixels.
warnings.filterwarnings("ignore", module=r"pydicom\.valuerep")


def read_dicom(path: Path, frame: int | str | None) -> tuple[np.ndarray, dict[str, str]]:
    """uint8 pixels, grey or RGB, and the header's fields."""
    dataset = pydicom.dcmread(path, force=True, defer_size="1 MB")
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or ""
    if str(kind).startswith(_DOCUMENT_CLASSES):
        raise NotAnImage("it is a DICOM document, not an image")
    if "Rows" not in dataset:
        raise UnusableImage("it is cut short, or holds no pixels")
    require_pixel_limit(dataset.Columns, dataset.Rows)
    index = choose_frame(int(dataset.get("NumberOfFrames") or 1), frame)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        syntax = (
            pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        )
        dataset.file_meta.TransferSyntaxUID = syntax
    shown = _display(pixels.pixel_array(dataset, index=index), dataset, index)
    header = {
        name: value
        for name, keywords in _FIELDS.items()
        for keyword in reversed(keywords)
        if (value := str(dataset.get(keyword) or "").strip())
    }
    return (shown.clip(0, 1) * 255).round().astype(np.uint8), header


def _display(stored: np.ndarray, dataset: pydicom.Dataset, index: int) -> np.ndarray:
    photometric = dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        coloured = pixels.apply_color_lut(stored, dataset)[..., :3]
        return coloured / (255 if coloured.max() <= 255 else 65535)
    if stored.ndim == 3:
        return stored / (2**dataset.BitsStored - 1)
    rescale = _of_frame(dataset, index, "PixelValueTransformationSequence")
    values = pixels.apply_modality_lut(stored, rescale)
    window = _of_frame(dataset, index, "FrameVOILUTSequence")
    if window.get("WindowCenter") is not None and (_first(window.get("WindowWidth")) or 0) > 0:
        shown = _window(values.astype(np.float32), window)
    elif window.get("VOILUTSequence"):
        depth = window.VOILUTSequence[0].LUTDescriptor[2]
        shown = pixels.apply_voi(values.astype(np.int64), window) / (2**depth - 1)
    elif values.dtype == np.uint8 and dataset.BitsStored == 8:
        shown = values / 255
    else:
        values = values.astype(np.float32)
        shown = (values - values.min()) / (np.ptp(values) or 1)
    return 1 - shown if photometric == "MONOCHROME1" else shown


def _of_frame(dataset: pydicom.Dataset, index: int, sequence: str) -> pydicom.Dataset:
    """Enhanced multi-frame objects keep the rescale and window in functional groups."""
    groups = [
        *(dataset.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1],
        *(dataset.get("SharedFunctionalGroupsSequence") or []),
    ]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), dataset)


def _window(values: np.ndarray, window: pydicom.Dataset) -> np.ndarray:
    """The three functions of DICOM PS3.3 C.11.2, onto [0, 1]."""
    centre, width = float(_first(window.WindowCenter)), float(_first(window.WindowWidth))
    function = window.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return expit(4 * (values - centre) / width)
    if function == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    return (values - centre) / width + 0.5


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, MultiValue) else value
