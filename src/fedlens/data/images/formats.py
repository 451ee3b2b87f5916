"""Telling images from other files by their content."""

from pathlib import Path

MAX_PIXELS = 80_000_000

# A file with one of these names is meant as an image, so it is reported if it is not one.
_IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp", ".avif",
    ".heic", ".heif", ".gif", ".dcm", ".dicom",
)  # fmt: skip
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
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


def choose_frame(frames: int, frame: int | str | None) -> int:
    if frames == 1:
        return 0
    if frame is None:
        raise UnusableImage(
            f"it has {frames} frames; choose one with data.image.frame (a number, or middle)"
        )
    if isinstance(frame, int) and frame >= frames:
        raise UnusableImage(f"it has {frames} frames, so data.image.frame must be below that")
    return frame if isinstance(frame, int) else frames // 2


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_IMAGE_SUFFIXES) else name


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def is_dicom(head: bytes) -> bool:
    # Old archives omit the preamble, and start at a tag of group 2 or 8.
    return head[128:132] == b"DICM" or (head[:2] in (b"\2\0", b"\x08\0") and head[3:4] == b"\0")


def is_image(path: Path) -> bool:
    if path.name.lower().endswith(_IMAGE_SUFFIXES + VOLUME_SUFFIXES):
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
