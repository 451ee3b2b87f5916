"""Facts about users' files, remembered in the cache for as long as a file is unchanged."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

from fedlens.storage.files import signature, staged
from fedlens.storage.locations import cache_folder

# File times are coarse: a file this fresh could change again and keep its times.
SETTLE_SECONDS = 2


def index_path(*name: object) -> Path:
    return cache_folder() / "files-v1" / f"{signature(*name)}.json"


def write_index(path: Path, content: Any) -> None:
    # Without it the work is done again next time, and nothing else changes.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with staged(path) as scratch:
            scratch.write_text(json.dumps(content))


class FileIndex:
    def __init__(self, *name: object) -> None:
        self._path = index_path(*name)
        self._stamps: dict[str, list[int] | None] = {}
        self._changed = False
        try:
            self._known: dict[str, Any] = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            self._known = {}

    def get(self, path: Path) -> Any | None:
        """What was put for this file, unless it has changed since. Call it before reading."""
        try:
            stat = path.stat()
        except OSError:
            return None
        stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
        settled = time.time() - stat.st_ctime > SETTLE_SECONDS
        self._stamps[str(path)] = stamp if settled else None
        known_stamp, facts = self._known.get(str(path), (None, None))
        return facts if known_stamp == stamp else None

    def put(self, path: Path, facts: Any) -> None:
        if stamp := self._stamps.get(str(path)):
            self._known[str(path)] = (stamp, facts)
            self._changed = True

    def save(self) -> None:
        if self._changed:
            write_index(self._path, self._known)
            self._changed = False
