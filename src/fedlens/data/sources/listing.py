"""The files under a folder."""

import os
from pathlib import Path

from fedlens.data.images.formats import is_image
from fedlens.errors import DataError, readable_name

_LITTER = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "dicomdir"})


def is_system_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def list_files(
    folder: Path,
    left_out: dict[Path, str] | None = None,
    unreadable: dict[Path, str] | None = None,
    above: tuple[str, ...] = (),
) -> list[Path]:
    """List the files in order. Add any that is passed over to `left_out` or `unreadable`."""
    left_out, unreadable = (
        {} if left_out is None else left_out,
        {} if unreadable is None else unreadable,
    )
    if (real := os.path.realpath(folder)) in above:
        left_out[folder] = "it is a link back to a folder above it"
        return []
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(
            f"Cannot list {readable_name(folder)}: {error.strerror}. Name a readable folder."
        ) from error
    files = []
    for entry in entries:
        path = folder / entry.name
        if is_system_file(entry.name):
            left_out[readable_name(path)] = "it is hidden, or a system's own file"
        elif not entry.name.isascii() and readable_name(path) != path:
            faults = unreadable if os.path.isdir(path) or is_image(path) else left_out  # noqa: PTH112
            faults[readable_name(path)] = "its name is not UTF-8; rename it"
        elif entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110
            faults = unreadable if is_image(path) else left_out
            faults[path] = "it is a link that leads nowhere, or in a loop; restore or remove it"
        elif entry.is_dir():
            files += list_files(path, left_out, unreadable, (*above, real))
        elif entry.is_file():
            files.append(path)
        else:
            left_out[path] = "it is no ordinary file"
    return files
