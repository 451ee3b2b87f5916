"""Decoding an image as a viewer shows it, and fitting it to the model's square."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TiffImageFile

from fedlens.data.images import formats, vectors
from fedlens.data.images.formats import UnusableImage
from fedlens.data.images.intensity import Window, own_window, to_8_bits, windowed
from fedlens.errors import DataError, readable_name
from fedlens.params.data import Image as ImageSettings

if TYPE_CHECKING:
    from pydicom import Dataset

    from fedlens.data.images.clips import Clip
    from fedlens.data.images.volumes import Volume

# Raise this when a change to decoding or fitting changes any pixel.
DECODER_VERSION = 4
_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP", "AVIF", "GIF")
# Their further pictures are previews and depth maps, not frames.
_ONE_PICTURE = ("MPO", "HEIF")
_WHITE_IS_ZERO = 0
_FRAMES = "fedlens frames"
# The bits of a TIFF page's type that mark a reduced copy and a transparency mask.
_NO_FRAME = 0b101


class Header(NamedTuple):
    format: str
    fields: dict[str, str]
    """Of a DICOM file."""
    stored_size: tuple[int, int]
    """Upright, but before a DICOM image's pixels are made square. A sheet's coordinates use it."""
    orientation: int = 1
    """EXIF's number for how the stored pixels are turned or mirrored to be upright."""
    frames: int = 1


class Decoded(NamedTuple):
    image: Image.Image
    header: Header
    window: Window | None = None
    """The one that was applied, if it was not the file's own and other images should share it."""


def load_image(
    path: str | os.PathLike[str], frame: int | str | None = None, window: Window | None = None
) -> np.ndarray:
    """Read an image, a DICOM file, or a frame of a clip or a volume, as a viewer shows it.

    Args:
        path: The file.
        frame: For a file with several frames, the number of one, or "middle".
        window: The stored values that become black and white, if the image has more than 8 bits
            and its file states no window. If left out, it is chosen from the image's values.

    Returns:
        Upright RGB pixels: uint8 (height, width, 3).

    Examples:
        >>> import fedlens
        >>> from PIL import Image
        >>> Image.new("L", (40, 30), 200).save("grey.png")
        >>> fedlens.load_image("grey.png").shape
        (30, 40, 3)
    """
    with naming(path := Path(path)):
        image, header, _ = decode(path, frame, window)
        if frame is None and header.frames > 1:
            raise UnusableImage(
                f"it has {header.frames} frames; choose one with data.image.frame (a number, or "
                "middle)"
            )
    return np.array(image)


def load_frames(path: Path, frames: Sequence[int], window: Window | None) -> Iterator[np.ndarray]:
    """Yield some frames of a file, from the first on. A clip or a volume is read only once."""
    with naming(path):
        if stack := _stack(path):
            yield from (np.array(image) for _, image, _ in stack.read(sorted(frames), window))
        else:
            yield from (np.array(decode(path, frame, window).image) for frame in sorted(frames))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn the reason why a file cannot be used into an error that names it."""
    try:
        yield
    except (UnusableImage, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot use the image {readable_name(path)}: {reason}.") from error


def _stack(path: Path) -> "Clip | Volume | None":
    """Open a clip or a volume. Their libraries are slow to import."""
    if (name := path.name.lower()).endswith(formats.OTHER_VOLUMES):
        raise UnusableImage("volumes are read from NIfTI and DICOM only; convert it")
    if name.endswith(formats.CLIP_SUFFIXES):
        formats.require_gpl_decoder("av", "a video clip")
        from fedlens.data.images.clips import Clip

        return Clip(path)
    if formats.is_volume(path):
        from fedlens.data.images.volumes import Volume

        return Volume(path)
    return None


def decode(path: Path, frame: int | str | None, window: Window | None = None) -> Decoded:
    """Decode one frame of a file: without `frame`, the middle one."""
    if stack := _stack(path):
        ((_, image, window),) = stack.read([formats.choose_frame(stack.frames, frame)], window)
        return Decoded(image, Header(stack.format, {}, image.size, frames=stack.frames), window)
    with _opened(path, frame) as file:
        header = _header(file, frame)
        if not isinstance(file, Image.Image):
            from fedlens.data.images import dicom

            pixels, window = dicom.read_pixels(file, frame, window)
            image = Image.fromarray(pixels).convert("RGB")
            square = image.resize(dicom.shown_size(file), Image.Resampling.BILINEAR)
            return Decoded(square, header, window)
        if (values := _deep_values(file, path)) is None:
            image, window = _on_black(ImageOps.exif_transpose(file)), None
        else:
            window = window or own_window(values[..., :3])
            image = _shown(values, window, file)
        return Decoded(image, header._replace(stored_size=image.size), window)


def read_header(path: Path, frame: int | str | None) -> Header:
    """Read what a file says of its image, without decoding any pixel."""
    if stack := _stack(path):
        formats.choose_frame(stack.frames, frame)
        return Header(stack.format, {}, stack.size, frames=stack.frames)
    with _opened(path, frame) as file:
        return _header(file, frame)


def read_values(path: Path, frame: int | str | None, content: bytes | None = None) -> np.ndarray:
    """Read an image upright, with its transparency and without scaling: grey, RGB or RGBA.

    `content` stands in for a file that is not on the disk.
    """
    if content is None and _stack(path):
        return np.asarray(decode(path, frame).image)
    with _opened(path, frame, content) as file:
        if not isinstance(file, Image.Image):
            return np.asarray(decode(path, frame).image)
        if (values := _deep_values(file, content or path)) is not None:
            return values
        mode = "RGBA" if file.has_transparency_data else "L" if file.mode in ("1", "L") else "RGB"
        return np.atleast_3d(np.asarray(ImageOps.exif_transpose(file).convert(mode)))


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn or mirror stored pixels as an EXIF orientation says."""
    values = values.swapaxes(0, 1) if orientation >= 5 else values
    rows, columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return values[:: -1 if rows else 1, :: -1 if columns else 1]


def _header(file: "Image.Image | Dataset", frame: int | str | None) -> Header:
    if not isinstance(file, Image.Image):
        from fedlens.data.images import dicom

        formats.choose_frame(frames := dicom.frame_count(file), frame)
        return Header("DICOM", dicom.header_of(file), (file.Columns, file.Rows), frames=frames)
    # Looking for a tag behind a PNG's pixels would decode them.
    orientation = _orientation(file) if file.format != "PNG" or "exif" in file.info else 1
    is_turned = orientation >= 5 and not isinstance(file, TiffImageFile)  # Pillow turns a TIFF.
    size = (file.height, file.width) if is_turned else file.size
    return Header(str(file.format), {}, size, orientation, file.info.get(_FRAMES, 1))


def _orientation(file: Image.Image) -> int:
    number = file.getexif().get(ExifTags.Base.Orientation, 1)
    return int(number) if number in range(1, 9) else 1


@contextmanager
def _opened(
    path: Path, frame: int | str | None, content: bytes | None = None
) -> Iterator["Image.Image | Dataset"]:
    """Open an image at its frame. Whatever fails within the block is an `UnusableImage`."""
    try:
        if path.suffix == vectors.SUFFIX:
            (square := Image.fromarray(vectors.read_square(path))).format = "features"
            yield square
            return
        head = formats.read_head(path) if content is None else b""
        if formats.is_dicom(head):
            from fedlens.data.images.dicom import open_dicom  # Slow to import.

            yield open_dicom(path)
            return
        source = path if content is None else io.BytesIO(content)
        with Image.open(source, formats=_formats(is_container=head[4:8] == b"ftyp")) as file:
            if file.format not in _ONE_PICTURE:
                frames = _frames(file)
                file.seek(frames[formats.choose_frame(len(frames), frame)])
                file.info[_FRAMES] = len(frames)
            formats.require_pixel_limit(*file.size)
            yield file
    except (UnusableImage, DataError):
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
    from pi_heif import register_heif_opener

    register_heif_opener()
    return (*_PILLOW_FORMATS, "HEIF")


def _frames(file: Image.Image) -> list[int]:
    """List the pages that are frames. A TIFF's thumbnails and pyramid levels are none."""
    pages = list(range(getattr(file, "n_frames", 1)))
    if not isinstance(file, TiffImageFile) or len(pages) == 1:
        return pages
    sides = {}
    for page in pages:
        file.seek(page)
        if not file.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _NO_FRAME:
            sides[page] = max(file.size)
    largest = max(sides.values(), default=0)
    return [page for page, side in sides.items() if side > largest // 2 + 1] or pages


def _deep_values(file: Image.Image, source: Path | bytes) -> np.ndarray | None:
    """Read upright grey, RGB or RGBA values of more than 8 bits. None for other images."""
    if file.mode.startswith(("I", "F")):
        return np.atleast_3d(np.asarray(ImageOps.exif_transpose(file)))
    if not _has_deep_colour(file):
        return None
    import cv2  # Slow to import, and seldom needed.

    content = np.frombuffer(source if isinstance(source, bytes) else source.read_bytes(), np.uint8)
    pages = (file.tell(), file.tell() + 1)
    _, (values, *_) = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, None, pages)
    values = np.atleast_3d(values)
    order = [2, 1, 0] if values.shape[2] > 2 else [0, 0, 0]
    values = values[..., order + ([-1] if values.shape[2] in (2, 4) else [])]
    # OpenCV turns a TIFF upright by itself.
    return upright(values, 1 if file.format == "TIFF" else _orientation(file))


def _has_deep_colour(file: Image.Image) -> bool:
    """16 bits in each of several channels, of which Pillow would keep the high byte."""
    if file.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(file, TiffImageFile):
        return 16 in file.tag_v2.get(BITSPERSAMPLE, ())
    layout = str([tile.args for tile in getattr(file, "tile", ())])
    return {"PNG": ";16", "PPM": "65535"}.get(str(file.format), "\0") in layout


def _shown(values: np.ndarray, window: Window, file: Image.Image) -> Image.Image:
    shares = windowed(values[..., :3], window)
    # Pillow heeds this tag for 8 bits and fewer only.
    if file.format == "TIFF" and file.getexif().get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        shares = 1 - shares
    if values.shape[2] == 4:
        shares *= values[..., 3:] / max(values[..., 3].max(), 255)
    levels = to_8_bits(shares)
    return Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0]).convert("RGB")


def _on_black(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")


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
    """Return a map over the model's square, laid back over the image. What the fit cut off is 0."""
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
