"""Whole-or-nothing writes, and JSON documents that carry their format version."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedlens.errors import StorageError


def signature(*parts: object) -> str:
    """A short, stable name for a combination of settings."""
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
        raise StorageError(
            f"Cannot write to {place}: {error.strerror or error}. Free some space, or work in a "
            "folder that you can write to. Then run the same command: what has finished is kept."
        ) from error


@contextmanager
def staged(target: Path, within: Path | None = None) -> Iterator[Path]:
    """A scratch path for a file or folder, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = (within or target.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        yield scratch
        scratch.replace(target)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.unlink(missing_ok=True)
        raise


def write_document(path: Path, version: int, content: dict[str, Any]) -> None:
    with staged(path) as scratch:
        text = json.dumps({"format_version": version, **content}, indent=2, allow_nan=False)
        scratch.write_text(text, encoding="utf-8")


def make_durable(path: Path) -> None:
    """The file and its name will outlast a power cut."""
    for target in (path, path.parent):
        descriptor = os.open(target, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_document(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StorageError(f"{path} is missing or damaged. Restore it from a copy.") from error
    require_version(path, version, newest_version)
    return content


def update_document(path: Path, newest_version: int, changes: dict[str, Any]) -> None:
    """It keeps its own version, since the rest of it stays as that version wrote it."""
    content = read_document(path, newest_version)
    write_document(path, json.loads(path.read_bytes())["format_version"], content | changes)


def require_version(path: Path, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise StorageError(
            f"{path} has format version {version}, and this fedlens reads up to "
            f"{newest_version}. Upgrade fedlens."
        )


def archive_of(path: Path) -> Path | None:
    """The zip file that a mask's path leads through, if any."""
    return next(filter(Path.is_file, path.parents), None)
