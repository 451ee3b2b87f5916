"""The ways in which a folder can hold labelled images."""

from fedlens.data.sources.layouts import (
    breakhis,
    busi,
    cbis_ddsm,
    class_folders,
    inbreast,
    manifest,
    medmnist,
    mias,
    octa500,
    phantom,
    sheet,
)
from fedlens.data.sources.layouts.base import Folder, Layout
from fedlens.errors import ParamsError, suggest

# Detection takes the first that matches.
LAYOUTS: dict[str, Layout] = {
    "sheet": sheet.LAYOUT,
    "manifest": manifest.LAYOUT,
    "synthetic": phantom.LAYOUT,
    "cbis_ddsm": cbis_ddsm.LAYOUT,
    "inbreast": inbreast.LAYOUT,
    "octa500": octa500.LAYOUT,
    "medmnist": medmnist.LAYOUT,
    "busi": busi.LAYOUT,
    "breakhis": breakhis.LAYOUT,
    "mias": mias.LAYOUT,
    "class_folders": class_folders.LAYOUT,
}


def choose_layout(folder: Folder, asked: str | None) -> str:
    if asked is None:
        return next(name for name, layout in LAYOUTS.items() if layout.matches(folder))
    if asked not in LAYOUTS:
        raise ParamsError(f"There is no layout '{asked}'. {suggest(asked, LAYOUTS)}")
    return asked
