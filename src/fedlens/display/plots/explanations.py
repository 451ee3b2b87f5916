"""Saliency maps and outlines over their images. These figures show patients."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from fedlens.display.plots.style import COLUMN, PAGE_WIDTH, Chart, chart, short
from fedlens.models.lesion_maps import OUTLINE

LESION_MAP = "lesion head"
_ACROSS = 4
_TRUE, _DRAWN = "#56B4E9", "#E69F00"


class Example(NamedTuple):
    title: str
    prediction: str
    """The predicted class, which the maps explain, and its probability."""
    pixels: np.ndarray
    """As the model sees them, from 0 to 1."""
    maps: dict[str, np.ndarray]
    mask: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"Example({self.title!r}: {self.prediction}; maps: {', '.join(self.maps)})"


class OutlinedCase(NamedTuple):
    title: str
    pixels: np.ndarray
    """As the model sees them."""
    true: np.ndarray
    """Each pixel's label, with 0 for the ground."""
    drawn: np.ndarray


def outlined_cases(title: str, cases: Sequence[OutlinedCase], synthetic: bool) -> Chart:
    with chart(title, synthetic, COLUMN, 1.7) as figure:
        for axes, case in zip_longest(figure.subplots(1, 3), cases):
            axes.set_axis_off()
            if case is None:
                continue
            axes.imshow(case.pixels)
            axes.set_title(case.title, fontsize=8)
            # A dark edge sets the lines off from tissue of their own colour.
            lines = [(case.true, "black", 2.2), (case.drawn, "black", 1.4)]
            for labels, tone, width in (*lines, (case.true, _TRUE, 1.4), (case.drawn, _DRAWN, 0.7)):
                for label in np.unique(labels[labels > 0]):
                    axes.contour(labels == label, [0.5], colors=tone, linewidths=width)
    return figure


def gallery(title: str, examples: Sequence[Example], synthetic: bool) -> Chart:
    """Draw a column for each example: the image with its lesion's outlines, then each map."""
    methods = list(examples[0].maps)
    with chart(title, synthetic, PAGE_WIDTH, 0.8 + 1.75 * (1 + len(methods))) as figure:
        grid = figure.subplots(1 + len(methods), max(_ACROSS, len(examples)), squeeze=False)
        for axes in grid[:, len(examples) :].ravel():
            axes.set_axis_off()
        for column, example in zip(grid.T, examples, strict=False):
            said = f"said {short(example.prediction[:-6], 16)}{example.prediction[-6:]}"
            column[0].set_title(f"{short(example.title, 28)}\n{said}", fontsize=8)
            column[0].imshow(example.pixels)
            for axes, method in zip(column[1:], methods, strict=True):
                axes.imshow(example.pixels.mean(axis=2), cmap="gray", vmin=0, vmax=1)
                axes.imshow(example.maps[method], cmap="inferno", alpha=0.55, vmin=0, vmax=1)
                if not example.maps[method].any():
                    said = "Nothing here speaks\nfor this class"
                    said = "No lesion found" if method == LESION_MAP else said
                    axes.text(0.5, 0.5, said, c="white", ha="center", transform=axes.transAxes)
            for axes in column:
                axes.set(xticks=[], yticks=[], frame_on=False)
                if example.mask is not None and not example.mask.all():
                    axes.contour(example.mask, [0.5], colors=_TRUE, linewidths=0.9)
            if (lesion := example.maps.get(LESION_MAP)) is not None and lesion.max() > OUTLINE:
                column[0].contour(lesion, [OUTLINE], colors=_DRAWN, linewidths=1.2)
        for axes, name in zip(grid[:, 0], ["image", *methods], strict=True):
            axes.set_ylabel(name)
    return figure


def galleries(title: str, examples: Sequence[Example], synthetic: bool) -> list[Chart]:
    starts = range(0, len(examples), _ACROSS)
    return [gallery(title, examples[start : start + _ACROSS], synthetic) for start in starts]
