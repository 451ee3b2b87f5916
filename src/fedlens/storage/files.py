"""Whole-or-nothing writes, and JSON documents that carry their format version."""

import hashlib
import json
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from fedlens.errors import StorageError

Entry = TypeVar("Entry")

_HOST = hashlib.sha256(platform.node().encode()).hexdigest()[:8]
_STALE_SECONDS = 24 * 3600
_LONGEST_ON_WINDOWS = 247  # Of a folder. A file's may have 12 more letters.


def signature(*parts: object) -> str:
    """Return a short, stable name for a combination of settings."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turns a full or read-only disk into an error that says what to do."""
    try:
        yield
    except OSError as error:
        if platform.system() == "Windows" and len(str(error.filename or "")) > _LONGEST_ON_WINDOWS:
            raise StorageError(
                f"A path in {place} is too long for Windows. Move the project to a shorter one, or "
                "have long paths enabled. Then run the same command: what has finished is kept."
            ) from error
        raise StorageError(
            f"Cannot write to {place}: {error.strerror or error}. Free some space, or work in a "
            "folder that you can write to. Then run the same command: what has finished is kept."
        ) from error


@contextmanager
def staged(target: Path, within: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(folder := (within or target.parent).absolute())
    scratch = folder / f".{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial"
    try:
        yield scratch
        scratch.replace(target)
    except BaseException:
        remove(scratch)
        raise


def remove(path: Path) -> None:
    """Remove a file or a folder, as far as that can be done."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@lru_cache(4096)  # Once for each folder, since some are large.
def _remove_leftovers(folder: Path) -> None:
    """Remove what a process that was killed had begun to write."""
    for path in folder.glob(".*.partial"):
        if ours := re.fullmatch(r"\.(?:(\w{8})-(\d+)-)?[0-9a-f]{8,32}\.partial", path.name):
            import psutil

            with suppress(OSError):
                is_stale = time.time() - path.stat().st_mtime > _STALE_SECONDS
                if is_stale or (ours[1] == _HOST and not psutil.pid_exists(int(ours[2]))):
                    remove(path)


def write_document(path: Path, version: int, content: dict[str, Any]) -> None:
    with staged(path) as scratch:
        text = json.dumps({"format_version": version, **content}, indent=2, allow_nan=False)
        scratch.write_text(text, encoding="utf-8")


def make_durable(path: Path) -> None:
    """Make a file and its name outlast a power cut."""
    # Windows syncs only a file that is open for writing, and opens no folder.
    targets = {path: os.O_RDWR} | ({} if os.name == "nt" else {path.parent: os.O_RDONLY})
    for target, mode in targets.items():
        descriptor = os.open(target, mode)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a stored file that lacks what the block takes from it into an error."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise StorageError(f"{path} is missing or damaged. Restore it from a copy.") from error


def read_document(path: Path, newest_version: int) -> dict[str, Any]:
    with reading(path):
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    require_version(path, version, newest_version)
    return content


def read_entry(path: Path, newest_version: int, key: str, kind: type[Entry]) -> Entry:
    content = read_document(path, newest_version)
    with reading(path):
        if not isinstance(entry := content[key], kind):
            raise TypeError(key)
    return entry


def update_document(path: Path, newest_version: int, changes: dict[str, Any]) -> None:
    """Change some entries of a document.

    It keeps its own version, since the rest of it stays as that version wrote it.
    """
    content = read_document(path, newest_version)
    write_document(path, json.loads(path.read_bytes())["format_version"], content | changes)


def require_version(path: Path, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise StorageError(
            f"{path} has format version {version}, and this fedlens reads up to "
            f"{newest_version}. Upgrade fedlens."
        )


def archive_of(path: Path) -> Path | None:
    """Return the zip file that a mask's path leads through, if any."""
    return next(filter(Path.is_file, path.parents), None)
