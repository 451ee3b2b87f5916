"""Names in any script: from an installed font, or with a line that says which font is missing."""

import textwrap
import unicodedata
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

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
    """The usual one first. Matplotlib's last resort has a box for every letter."""
    upright = (f for f in font_manager.fontManager.ttflist if f.style == "normal")
    files = {f.name: f.fname for f in sorted(upright, key=lambda f: (f.weight == 400, f.fname))}
    names = sorted(files, key=lambda name: (name != _USUAL, "Sans" not in name, name))
    return [FT2Font(files[name]) for name in names if "Last Resort" not in name]


def _noto_for(letter: str) -> str:
    script = unicodedata.name(letter, "SYMBOLS").replace("-", " ").split()[0]
    if unicodedata.category(letter).startswith("S"):
        return "Noto Sans Symbols"
    return f"Noto Sans {'CJK' if script in _EAST_ASIAN else script.title()}"
