"""Lesions that a sheet gives as boxes or circles."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from fedlens.data.images.masks import Box, shape_text
from fedlens.data.names import is_missing, word
from fedlens.data.sources.sheets.table import Record, SheetTable

_CENTRE = ("xcenter xcentre centerx centrex cx", "ycenter ycentre centery centrey cy")
_SIZE = ("w width boxwidth bboxwidth bboxw", "h height boxheight bboxheight bboxh")
# For each way to give a shape, the names of each of its columns. The first that fits is taken.
_FORMS = {
    "corners": (
        "xmin x1 left minx",
        "ymin y1 top miny",
        "xmax x2 right maxx",
        "ymax y2 bottom maxy",
    ),
    "centre and radius": (f"x {_CENTRE[0]}", f"y {_CENTRE[1]}", "r radius"),
    "list of x, y, width and height": ("bbox box boundingbox",),
    "centre and size": (*_CENTRE, *_SIZE),
    "top left corner and size": ("x left xmin bboxx", "y top ymin bboxy", *_SIZE),
}
FORMS_IN_WORDS = "xmin, ymin, xmax and ymax; x, y, width and height; bbox; or x, y and radius"


class Shape(NamedTuple):
    kind: str
    box: Box
    frame: tuple[float, float] | None = None
    """The width and height that its coordinates refer to, if not the image's own."""

    def entry(self, width: int, height: int) -> str | None:
        """Return its entry for the manifest's `masks`; None if its centre is outside the image."""
        across, down = self.frame or (width, height)
        left, top, right, bottom = self.box
        box = (left / across, top / down, right / across, bottom / down)
        inside = 0 <= box[0] + box[2] <= 2 and 0 <= box[1] + box[3] <= 2
        return shape_text(self.kind, box) if inside else None

    def overflows(self, width: int, height: int) -> bool:
        """Say whether it reaches well past the right or the lower edge of its image."""
        across, down = self.frame or (width, height)
        left, top, right, bottom = self.box
        if self.kind == "ellipse":  # A circle around a lesion at the edge does cross it.
            right, bottom = (left + right) / 2, (top + bottom) / 2
        return right > 1.1 * across or bottom > 1.1 * down


def has_shapes(words: Collection[str]) -> bool:
    return any(all(set(names.split()) & set(words) for names in form) for form in _FORMS.values())


@dataclass(frozen=True)
class ShapeColumns:
    form: str
    columns: list[str]
    frame: list[str]
    """Those with the image's width and height, if the sheet has both."""

    @classmethod
    def of(cls, table: SheetTable) -> "ShapeColumns | None":
        by_word = {word(column): column for column in table.columns}

        def find(wanted: tuple[str, ...]) -> list[str]:
            candidates = [[by_word[n] for n in names.split() if n in by_word] for names in wanted]
            return [columns[0] for columns in candidates] if all(candidates) else []

        for form, wanted in _FORMS.items():
            if columns := find(wanted):
                frame = find(("imagewidth width", "imageheight height"))
                return cls(form, columns, [] if set(frame) & set(columns) else frame)
        return None

    def __str__(self) -> str:
        return f"The sheet's {', '.join(self.columns)} give each lesion's {self.form}."

    def read(self, record: Record) -> Shape | None:
        """Read a row's shape, or None if it gives none.

        A ValueError says what is wrong with one.
        """
        cells = [record.cells[column] for column in self.columns]
        if all(is_missing(cell) or cell == "[]" for cell in cells):
            return None
        if len(cells) == 1:
            cells = re.split(r"[,;\s]+", cells[0].strip("[]() "))
        try:
            values = [float(cell.replace(",", ".")) for cell in cells]
            box = self._box(*values)
            frame = [float(record.cells[column].replace(",", ".")) for column in self.frame]
        except (TypeError, ValueError):
            raise ValueError(f"its {self.form} must be given in numbers") from None
        if not any(values):
            return None
        if not (box[0] < box[2] and box[1] < box[3] and all(side > 0 for side in frame)):
            raise ValueError("its lesion has no area")
        kind = "ellipse" if "radius" in self.form else "box"
        if max(values) <= 1:
            return Shape(kind, box, (1, 1))
        return Shape(kind, box, (frame[0], frame[1]) if frame else None)

    def _box(self, x: float, y: float, *rest: float) -> Box:
        across, down = (2 * rest[0], 2 * rest[0]) if "radius" in self.form else rest
        if self.form == "corners":
            return x, y, across, down
        if self.form.startswith("centre"):
            x, y = x - across / 2, y - down / 2
        return x, y, x + across, y + down
