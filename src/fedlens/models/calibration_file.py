"""The `calibration` key of a bundle's description, and the warm-up's statistics beside it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedlens.errors import StorageError
from fedlens.models.adjustment import Adjustment
from fedlens.models.bundle import DESCRIPTION, FORMAT_VERSION
from fedlens.models.checkpoint import Arrays, prefixed, under
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import read_document, write_document

Adjustments = dict[str | None, Adjustment]


def read_calibration(folder: Path) -> tuple[str, Adjustments, dict[str, Any]] | None:
    """Its name, the adjustment of each client or of None, and the facts stored with it."""
    content = read_document(folder / DESCRIPTION, FORMAT_VERSION).get("calibration")
    if not content:
        return None
    try:
        name, entries = content["name"], content["adjustments"]
        if not (re.fullmatch(r"\w+", name) and all(e["temperature"] > 0 for e in entries)):
            raise ValueError(name)
        warmed = any(entry["warmed_up"] for entry in entries)
        arrays = read_arrays(_statistics_file(folder, name))[0] if warmed else {}
        adjustments = {
            e["client"]: Adjustment(e["temperature"], e["threshold"], under(str(index), arrays))
            for index, e in enumerate(entries)
        }
        return name, adjustments, content["facts"]
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(
            f"The calibration in {folder / DESCRIPTION} is damaged. Calibrate the run again."
        ) from error


def write_calibration(
    folder: Path, name: str, adjustments: Mapping[str | None, Adjustment], facts: dict[str, Any]
) -> list[Path]:
    """The files that it wrote, the description last."""
    entries, files = [], []
    arrays: Arrays = {}
    for index, (client, one) in enumerate(adjustments.items()):
        values = {"temperature": one.temperature, "threshold": one.threshold}
        entries.append({"client": client, **values, "warmed_up": bool(one.statistics)})
        arrays |= prefixed(str(index), one.statistics)
    if arrays:
        files.append(_statistics_file(folder, name))
        write_arrays(files[0], arrays)
    content = read_document(folder / DESCRIPTION, FORMAT_VERSION)
    content["calibration"] = {"name": name, "adjustments": entries, "facts": facts}
    write_document(folder / DESCRIPTION, FORMAT_VERSION, content)
    for older in set(folder.glob(_statistics_file(folder, "*").name)) - set(files):
        older.unlink()
    return [*files, folder / DESCRIPTION]


def _statistics_file(folder: Path, name: str) -> Path:
    return folder / f"warm-up-{name}.safetensors"
