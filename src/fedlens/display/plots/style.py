"""The one style, applied to our figures without touching a user's own settings."""

import io
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

# Okabe and Ito's colour-blind-safe palette.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
INK = "#222222"
COLUMN, PAGE_WIDTH = 3.5, 7.2
"""A journal's widths, in inches. A column also fills a phone at a size that can be read."""
PRINT_DPI = 300
_DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (1, 3)), (0, (5, 1, 1, 1, 1, 1)), (0, (2, 4)))
_MARKERS, _HATCHES = "osD^vPX*", ("", "///", "...", "xxx", "\\\\\\", "---", "ooo", "+++")
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "lines.markersize": 4.5,
    "hatch.linewidth": 0.5,
    "figure.facecolor": "white",
    "figure.titlesize": 9,
    "savefig.dpi": 140,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "text.parse_math": False,  # A dollar sign in a class name is text.
}


class Chart(Figure):
    """A figure that shows itself in a notebook, with no pyplot state."""

    caption = ""
    synthetic = False
    resolution: float | None = None

    def save(self, target: Path | io.BytesIO) -> None:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The figure says so.
            self.savefig(target, dpi=self.resolution)

    def headed(self, text: str) -> None:
        lines = textwrap.fill(text, int(12.5 * self.get_figwidth()))
        self.suptitle(lines, x=0.01, ha="left", fontweight="bold", size=9, parse_math=False)

    @contextmanager
    def for_print(self) -> Iterator[None]:
        """Drop the title, which a journal sets itself. That the data is synthetic stays."""
        self.headed("Synthetic data" if self.synthetic else "")
        self.resolution = PRINT_DPI
        try:
            yield
        finally:
            self.headed(self.caption)
            self.resolution = None

    def _repr_png_(self) -> bytes:
        self.save(buffer := io.BytesIO())
        return buffer.getvalue()


@contextmanager
def chart(title: str, synthetic: bool, width: float, height: float) -> Iterator[Chart]:
    with matplotlib.rc_context(STYLE):
        figure = Chart(figsize=(width, height), layout="constrained")
        figure.caption = f"{title} (synthetic data)" if synthetic else title
        figure.synthetic = synthetic
        figure.headed(figure.caption)
        yield figure
        use_fonts_for(figure)


def line(index: int) -> dict[str, Any]:
    """Return its colour, and dashes that tell it apart in grey."""
    return {"color": colour(index), "linestyle": _DASHES[index % len(_DASHES)]}


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def bar(index: int) -> dict[str, Any]:
    return {"color": colour(index), "hatch": _HATCHES[index % len(_HATCHES)], "edgecolor": "white"}


def folded(name: str, most: int = 40) -> str:
    """Wrap a name for the side of a figure that is one column wide."""
    return textwrap.fill(short(name, most), 20)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def short(name: str, most: int = 24) -> str:
    """Cut in the middle: long names tend to differ at their ends."""
    end = most // 3
    return name if len(name) <= most else f"{name[: most - end - 1]}…{name[-end:]}"


def legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    # Explicit labels: matplotlib drops those that start with an underscore when it collects them.
    handles, labels = zip(*entries, strict=True)
    columns = max(1, int(16 * figure.get_figwidth()) // (max(map(len, labels)) + 8))
    figure.legend(handles, labels, loc="outside lower center", ncols=min(columns, len(labels)))


def say_empty(axes: Axes, reason: str) -> None:
    axes.text(0.5, 0.5, reason, ha="center", va="center", transform=axes.transAxes, wrap=True)


_USUAL = "DejaVu Sans"
_EAST_ASIAN = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "FULLWIDTH", "IDEOGRAPHIC")


def use_fonts_for(figure: Figure) -> None:
    texts = figure.findobj(Text)
    letters = {letter for text in texts for letter in text.get_text() if letter > "~"}
    fonts = {letter: _font_with(letter) for letter in sorted(letters)}
    if further := sorted(set(filter(None, fonts.values())) - {_USUAL}):
        for text in texts:
            text.set_fontfamily([_USUAL, *further])
    if missing := sorted({_noto_for(letter) for letter, font in fonts.items() if font is None}):
        note = f"Some letters cannot be drawn. Install the font {' and '.join(missing)}."
        figure.supylabel(textwrap.fill(note, int(16 * figure.get_figheight())), size=7)


@cache
def _font_with(letter: str) -> str | None:
    for font in _installed():
        if font.get_char_index(ord(letter)):
            return font.family_name
    return None


@cache
def _installed() -> list[FT2Font]:
    """Return the installed fonts.

    The usual one first. Matplotlib's last resort has a box for every letter.
    """
    upright = (f for f in font_manager.fontManager.ttflist if f.style == "normal")
    files = {f.name: f.fname for f in sorted(upright, key=lambda f: (f.weight == 400, f.fname))}
    names = sorted(files, key=lambda name: (name != _USUAL, "Sans" not in name, name))
    return [FT2Font(files[name]) for name in names if "Last Resort" not in name]


def _noto_for(letter: str) -> str:
    script = unicodedata.name(letter, "SYMBOLS").replace("-", " ").split()[0]
    if unicodedata.category(letter).startswith("S"):
        return "Noto Sans Symbols"
    return f"Noto Sans {'CJK' if script in _EAST_ASIAN else script.title()}"
