"""Decoding an image as a viewer shows it, and fitting it to the model's square."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TiffImageFile

from fedlens.data.images import formats
from fedlens.data.images.formats import UnusableImage
from fedlens.errors import DataError, readable_name
from fedlens.params.data import Image as ImageSettings

if TYPE_CHECKING:
    from pydicom import Dataset

# Raise this when a change to decoding or fitting changes any pixel.
DECODER_VERSION = 3
_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "AVIF", "GIF")
# Their further pictures are previews and depth maps, not frames.
_ONE_PICTURE = ("MPO", "HEIF")
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_WHITE_IS_ZERO = 0


class Decoded(NamedTuple):
    image: Image.Image
    format: str
    header: dict[str, str]
    stored_size: tuple[int, int]
    """Before a DICOM image's pixels are made square. A sheet's coordinates refer to it."""


def load_image(path: str | os.PathLike[str], frame: int | str | None = None) -> np.ndarray:
    """Read an image or a DICOM file as a viewer shows it.

    Args:
        path: The file.
        frame: For a file with several frames, the number of one, or "middle".

    Returns:
        Upright RGB pixels: uint8 (height, width, 3).

    Examples:
        >>> import fedlens
        >>> from PIL import Image
        >>> Image.new("L", (40, 30), 200).save("grey.png")
        >>> fedlens.load_image("grey.png").shape
        (30, 40, 3)
    """
    try:
        return np.array(decode(Path(path), frame).image)
    except UnusableImage as error:
        raise DataError(f"Cannot use the image {readable_name(Path(path))}: {error}.") from error


def decode(path: Path, frame: int | str | None) -> Decoded:
    with _opened(path, frame) as file:
        if isinstance(file, Image.Image):
            image = _upright_rgb(file, path)
            return Decoded(image, str(file.format), {}, image.size)
        from fedlens.data.images import dicom

        image = Image.fromarray(dicom.read_pixels(file, frame)).convert("RGB")
        square = image.resize(dicom.shown_size(file), Image.Resampling.BILINEAR)
        return Decoded(square, "DICOM", dicom.header_of(file), image.size)


def read_header(path: Path, frame: int | str | None) -> tuple[str, dict[str, str], tuple[int, int]]:
    """The format, the header's fields and the stored size, without decoding any pixel."""
    with _opened(path, frame) as file:
        if isinstance(file, Image.Image):
            return str(file.format), {}, file.size
        from fedlens.data.images import dicom

        formats.choose_frame(dicom.frame_count(file), frame)
        return "DICOM", dicom.header_of(file), (file.Columns, file.Rows)


@contextmanager
def _opened(path: Path, frame: int | str | None) -> Iterator["Image.Image | Dataset"]:
    """Whatever fails within the block is an `UnusableImage`."""
    if path.name.lower().endswith(formats.VOLUME_SUFFIXES):
        raise UnusableImage("it is a volume; export the slices that you want as images")
    try:
        head = formats.read_head(path)
        if formats.is_dicom(head):
            from fedlens.data.images.dicom import open_dicom  # Slow to import.

            yield open_dicom(path)
            return
        with Image.open(path, formats=_formats(is_container=head[4:8] == b"ftyp")) as file:
            if file.format not in _ONE_PICTURE:
                file.seek(formats.choose_frame(getattr(file, "n_frames", 1), frame))
            formats.require_pixel_limit(*file.size)
            yield file
    except UnusableImage:
        raise
    except UnidentifiedImageError as error:
        raise UnusableImage("it is not an image in a known format; replace or remove it") from error
    except Image.DecompressionBombError as error:
        limit = formats.MAX_PIXELS // 10**6
        raise UnusableImage(f"it is over the limit of {limit} megapixels; reduce it") from error
    except Exception as error:  # Each decoder fails in its own way on a damaged file.
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:160]
        raise UnusableImage(f"{reason or 'it is damaged'}; replace or remove it") from error


def _formats(is_container: bool) -> tuple[str, ...]:
    if not is_container:
        return _PILLOW_FORMATS
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return (*_PILLOW_FORMATS, "HEIF")


def _upright_rgb(file: Image.Image, path: Path) -> Image.Image:
    if _has_deep_colour(file):
        return to_rgb(_deep_colour(file, path))
    image = to_rgb(ImageOps.exif_transpose(file))
    # Pillow heeds this tag for 8 bits and fewer only.
    is_deep = isinstance(file, TiffImageFile) and file.mode.startswith(("I", "F"))
    if is_deep and file.getexif().get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        return ImageOps.invert(image)
    return image


def _has_deep_colour(file: Image.Image) -> bool:
    """16 bits in each of several channels, of which Pillow would keep the high byte."""
    if file.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(file, TiffImageFile):
        return 16 in file.tag_v2.get(BITSPERSAMPLE, ())
    layout = str([tile.args for tile in getattr(file, "tile", ())])
    return {"PNG": ";16", "PPM": "65535"}.get(str(file.format), "\0") in layout


def _deep_colour(file: Image.Image, path: Path) -> Image.Image:
    import cv2  # Slow to import, and seldom needed.

    content, frame = np.fromfile(path, np.uint8), file.tell()
    _, (values, *_) = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, None, (frame, frame + 1))
    values = np.atleast_3d(values)
    image = Image.fromarray(_to_8_bits(values[..., [2, 1, 0] if values.shape[2] > 2 else [0] * 3]))
    if values.shape[2] in (2, 4):
        image.putalpha(Image.fromarray(_to_8_bits(values[..., -1])))
    if not isinstance(file, TiffImageFile):  # OpenCV turns a TIFF upright by itself.
        image.info["exif"] = file.getexif().tobytes()
    return ImageOps.exif_transpose(image)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Pillow would clip at 255. 16-bit files often hold 12-bit data, so go by the depth in use."""
    is_integer, values = values.dtype.kind != "f", np.nan_to_num(values.astype(np.float32))
    low, high = values.min(), values.max()
    if is_integer and low >= 0 and high < 2**16:
        low, high = 0, next(2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits)
    return ((values - low) / ((high - low) or 1) * 255).round().astype(np.uint8)


def fit_square(pixels: np.ndarray, settings: ImageSettings) -> np.ndarray:
    image, size = Image.fromarray(pixels), (settings.size, settings.size)
    method = Image.Resampling.BILINEAR
    if settings.fit == "crop":
        return np.array(ImageOps.fit(image, size, method))
    if settings.fit in ("pad", "center"):
        scale = settings.size / max(image.size) if settings.fit == "pad" else 1
        width, height = (max(1, round(side * scale)) for side in image.size)
        square = Image.new("RGB", size)
        corner = ((settings.size - width) // 2, (settings.size - height) // 2)
        square.paste(image.resize((width, height), method), corner)
        return np.array(square)
    return np.array(image.resize(size, method))


def unfit_square(
    values: np.ndarray, width: int, height: int, settings: ImageSettings
) -> np.ndarray:
    """A map over the model's square, laid back over the image. What the fit cut off is 0."""
    size = settings.size
    scales = {"pad": size / max(width, height), "crop": size / min(width, height), "center": 1}
    sides = np.array([width, height])
    fitted = sides * scales[settings.fit] if settings.fit in scales else np.array([size, size])
    corner = (size - fitted) / 2
    if settings.fit != "crop":  # It is pasted at whole pixels.
        fitted = np.maximum(1, fitted.round())
        corner = (size - fitted) // 2
    extent = tuple(np.append(corner, corner + fitted) * len(values) / size)
    image = Image.fromarray(values.astype(np.float32)).transform(
        (width, height), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR
    )
    return np.array(image)
