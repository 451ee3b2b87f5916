"""Near duplicates: cheap candidates, each verified by aligning the two images."""

from typing import NamedTuple


class Link(NamedTuple):
    first: str
    second: str
    inliers: int | None
    """The keypoints that align two overlapping images; None for copies in the same frame."""
