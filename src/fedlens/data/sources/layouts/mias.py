"""MIAS (Suckling et al. 1994): `mdb001.pgm`, labelled by the rows of `Info.txt`."""

import re
from collections import defaultdict
from pathlib import Path

from fedlens.data.sources.layouts.base import Folder, Layout, Sample
from fedlens.data.sources.sheets.shapes import Shape
from fedlens.errors import DataError

_FILM = re.compile(r"mdb\d{3}")
_SEVERITY = ("normal", "benign", "malignant")
_SIDE = 1024
"""Of the films that the coordinates refer to, with the origin at the bottom left."""


def matches(folder: Folder) -> bool:
    return bool(folder.images) and all(_FILM.fullmatch(path.stem) for path in folder.images)


def read(folder: Folder) -> list[Sample]:
    sheets = [path for path in folder.files if path.name.lower() == "info.txt"]
    if not sheets:
        raise DataError(f"MIAS is labelled by Info.txt, which is not in {folder.root}. Add it.")
    findings, circles = _read_findings(sheets[0])
    films = {path.stem: path for path in folder.images}
    for path in (path for film, path in films.items() if film not in findings):
        folder.refuse(path, "Info.txt has no row for it")
    folder.unmatched += [f"Info.txt: no image matches '{f}'" for f in findings if f not in films]
    return [
        Sample(path, max(findings[film], key=_SEVERITY.index), _patient(film), shapes=circles[film])
        for film, path in films.items()
        if film in findings
    ]


def _patient(film: str) -> str:
    """Return a film's patient. An odd film and the next are one woman's two breasts."""
    return f"{(int(film[3:]) + 1) // 2:03d}"


def _read_findings(sheet: Path) -> tuple[dict[str, list[str]], dict[str, tuple[Shape, ...]]]:
    findings = defaultdict(list)
    circles: dict[str, tuple[Shape, ...]] = defaultdict(tuple)
    text = sheet.read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), start=1):
        fields = line.upper().split()
        if not fields or not _FILM.fullmatch(film := fields[0].lower()):
            continue
        match fields[2:4]:
            case ["NORM", *_]:
                findings[film].append("normal")
            case [_, "B" | "M" as severity]:
                findings[film].append("benign" if severity == "B" else "malignant")
                if len(place := fields[4:7]) == 3 and all(map(str.isdecimal, place)):
                    x, y, radius = int(place[0]), _SIDE - int(place[1]), int(place[2])
                    box = (x - radius, y - radius, x + radius, y + radius)
                    circles[film] += (Shape("ellipse", box, (_SIDE, _SIDE)),)
            case _:
                raise DataError(
                    f"{sheet}, line {number}: '{line.strip()}' has neither NORM nor a severity "
                    "of B or M. Correct the row."
                )
    return findings, circles


LAYOUT = Layout(matches, read)
