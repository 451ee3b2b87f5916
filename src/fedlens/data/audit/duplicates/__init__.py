"""Near duplicates: cheap candidates, each verified by aligning the two images."""

from typing import NamedTuple

THOROUGH_UP_TO = 10_000
"""With more images than this, only copies in the same frame are looked for, not cropped ones."""


class Link(NamedTuple):
    first: str
    second: str
    inliers: int | None
    """The keypoints that align two overlapping images; None for copies in the same frame."""
