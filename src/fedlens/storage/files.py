"""Whole-or-nothing writes, and JSON documents that carry their format version."""

import hashlib
import json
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
def staged(target: Path) -> Iterator[Path]:
    """A scratch path for a file or folder, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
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


def read_document(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StorageError(f"{path} is missing or damaged. Restore it from a copy.") from error
    if version > newest_version:
        raise StorageError(
            f"{path} has format version {version}, and this fedlens reads up to "
            f"{newest_version}. Upgrade fedlens."
        )
    return content
