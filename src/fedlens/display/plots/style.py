"""The one style, applied to our figures without touching a user's own settings."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
INK = "#222222"
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.facecolor": "white",
    "savefig.dpi": 110,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "text.parse_math": False,  # A dollar sign in a class name is text.
}


class Chart(Figure):
    """A figure that shows itself in a notebook, with no pyplot state."""

    def save(self, target: Path | io.BytesIO) -> None:
        with matplotlib.rc_context(STYLE):
            self.savefig(target)

    def _repr_png_(self) -> bytes:
        self.save(buffer := io.BytesIO())
        return buffer.getvalue()


@contextmanager
def chart(title: str, synthetic: bool, width: float, height: float) -> Iterator[Chart]:
    with matplotlib.rc_context(STYLE):
        figure = Chart(figsize=(width, height), layout="constrained")
        suffix = " (synthetic data)" if synthetic else ""
        figure.suptitle(title + suffix, x=0.01, ha="left", fontweight="bold")
        yield figure


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def short(name: str, most: int = 24) -> str:
    """Cut in the middle: long names tend to differ at their ends."""
    end = most // 3
    return name if len(name) <= most else f"{name[: most - end - 1]}…{name[-end:]}"


def legend(figure: Figure, entries: Sequence[tuple[Any, str]], columns: int = 5) -> None:
    # Explicit labels: matplotlib drops those that start with an underscore when it collects them.
    handles, labels = zip(*entries, strict=True)
    figure.legend(handles, labels, loc="outside lower center", ncols=min(columns, len(labels)))


def say_empty(axes: Axes, reason: str) -> None:
    axes.text(0.5, 0.5, reason, ha="center", va="center", transform=axes.transAxes)
