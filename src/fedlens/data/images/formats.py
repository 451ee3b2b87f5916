"""Telling images from other files by their content."""

from importlib.util import find_spec
from pathlib import Path

from fedlens.data.images.vectors import SUFFIX as VECTOR_SUFFIX
from fedlens.errors import DataError

MAX_PIXELS = 80_000_000

# A file with one of these names is meant as an image, so it is reported if it is not one.
_IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp", ".avif",
    ".heic", ".heif", ".gif", ".dcm", ".dicom",
)  # fmt: skip
VOLUME_SUFFIXES, OTHER_VOLUMES = (".nii", ".nii.gz"), (".nrrd", ".mha", ".mhd")
CLIP_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
_SUFFIXES = (*_IMAGE_SUFFIXES, *VOLUME_SUFFIXES, *OTHER_VOLUMES, *CLIP_SUFFIXES, VECTOR_SUFFIX)
_HEAD_BYTES = 132

# The ancillary pictures of a DICOM study.
SCOUT, DOSE_PAGE, SCREEN_CAPTURE = "scout view (localizer)", "dose report", "screen capture"


class UnusableImage(Exception):
    """Carries the reason alone; the caller knows the file."""


class NotAnImage(UnusableImage):
    """A DICOM object that holds no image by design."""


def require_pixel_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnusableImage(
            f"{width} by {height} is over the limit of {MAX_PIXELS // 10**6} megapixels; reduce it"
        )


def require_gpl_decoder(module: str, what: str) -> None:
    """Stop at a file whose decoder is not installed, so that it is never skipped as damaged."""
    if find_spec(module) is None:
        raise DataError(
            f"A file is {what}, whose decoder is under the GPL, and so is an extra. Run "
            "`pip install 'fedlens[gpl]'`."
        )


def choose_frame(frames: int, frame: int | str | None) -> int:
    """Return the frame that was asked for, or else the middle one."""
    if frames == 1:
        return 0
    if frame in (None, "middle"):
        return frames // 2
    if frame not in range(frames):
        raise UnusableImage(f"it has {frames} frames, so data.image.frame must be below that")
    return int(frame)


def spaced_frames(frames: int, most: int) -> list[int]:
    """Return the middles of at most this many equal parts, the one nearest the centre first."""
    count = min(frames, most)
    middles = [int((part + 0.5) * frames / count) for part in range(count)]
    return [middles.pop(count // 2), *middles]


def without_suffix(name: str) -> str:
    return name[: -len(next((s for s in _SUFFIXES if name.lower().endswith(s)), "")) or None]


def stem_of(path: Path) -> str:
    """Return a file's name without its suffix, which for NIfTI may have two parts."""
    return without_suffix(path.name) if is_volume(path) else path.stem


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def is_dicom(head: bytes) -> bool:
    # Old archives omit the preamble, and start at a tag of group 2 or 8.
    return head[128:132] == b"DICM" or (head[:2] in (b"\2\0", b"\x08\0") and head[3:4] == b"\0")


def is_image(path: Path) -> bool:
    if path.name.lower().endswith(_SUFFIXES):
        return True
    try:
        head = read_head(path)
    except OSError:
        return not path.suffix[1:].isalpha()  # It may be a DICOM file: let reading report it.
    return (
        is_dicom(head)
        or head.startswith(
            (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"GIF8", b"P5\n", b"P6\n")
        )
        or (head.startswith(b"BM") and head[6:10] == bytes(4))
        or head[8:12] == b"WEBP"
        or head[4:12] in (b"ftypavif", b"ftypheic", b"ftypheix", b"ftypmif1")
    )
