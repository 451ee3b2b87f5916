"""A video clip's frames, upright and one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from PIL import Image

from fedlens.data.images.formats import UnusableImage, require_pixel_limit
from fedlens.data.images.intensity import Window

MOST_FRAMES = 100_000
# A playlist under a clip's name would have FFmpeg open other files, or call a host.
_ONLY_THIS_FILE = {"format_whitelist": "mov,avi,matroska,mpeg,asf", "protocol_whitelist": "none"}


class Clip:
    format = "video"

    def __init__(self, path: Path) -> None:
        self._path, self.frames = path, 0
        with self._opened() as clip:
            stream = clip.streams.video[0]
            require_pixel_limit(stream.width, stream.height)
            stated, stored = stream.frames, 0
            for packet in (packet for packet in clip.demux(stream) if packet.size):
                stored, self.frames = stored + 1, self.frames + (not packet.is_discard)
                if max(stated, stored) > MOST_FRAMES:
                    raise UnusableImage(f"it is over the limit of {MOST_FRAMES:,} frames; cut it")
            # An AVI file also counts the frames that were dropped when it was recorded.
            if not self.frames or (stored < stated and "mov" in clip.format.name):
                raise UnusableImage("it is cut short; replace or remove it")
            self.size = round(stream.width * (stream.sample_aspect_ratio or 1)), stream.height
            require_pixel_limit(*self.size)

    def read(
        self, frames: Sequence[int], window: Window | None
    ) -> Iterator[tuple[int, Image.Image, None]]:
        """Yield these frames. It decodes the whole clip, so that any damage shows."""
        wanted = set(frames)
        with self._opened() as clip:
            clip.streams.video[0].codec_context.options = {"err_detect": "explode"}
            for number, frame in enumerate(clip.decode(video=0)):
                if number in wanted:
                    wanted.remove(number)
                    image = frame.to_image().resize(self.size, Image.Resampling.BILINEAR)
                    yield number, image.rotate(frame.rotation, expand=True), None
        if wanted:
            raise UnusableImage("it is cut short; replace or remove it")

    @contextmanager
    def _opened(self) -> Iterator[InputContainer]:
        try:
            with self._path.open("rb") as file, av.open(file, "r", options=_ONLY_THIS_FILE) as clip:
                if not clip.streams.video:
                    raise UnusableImage("it holds no video; remove it")
                yield clip
        except av.FFmpegError as error:
            raise UnusableImage(
                "it is damaged, or no video in a known format; replace or remove it"
            ) from error
