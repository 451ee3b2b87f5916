"""A capped cache of arrays on disk, safe to share between processes and to delete at any time.

Each entry is one file, written whole and checked on reading. Entries are read, not mapped:
a mapped file that is cut short kills the process.
"""

import contextlib
import json
import os
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fedlens.progress import log
from fedlens.storage.files import signature, staged
from fedlens.storage.locations import cache_folder

FORMAT_FOLDER = "arrays-v1"
MEMORY_BYTES = 512 * 2**20
DISK_RESERVE_BYTES = 2**30
# Other processes write too, so the usage is counted again after this share of the cap.
RECOUNT_SHARE = 0.05
# File times are coarse: a file this fresh could change again and keep its times.
SETTLE_SECONDS = 2
_SHELF_NAME = re.compile(r"[0-9a-f]{32}-(\d+)")


class Cache:
    """Holds the budget. Room is made by removing whole shelves, least recently used first."""

    def __init__(self, cap_gb: float) -> None:
        self.folder = cache_folder() / FORMAT_FOLDER
        self.cap = int(cap_gb * 1e9)
        self.memory_left = min(self.cap, MEMORY_BYTES)
        self.full = self.cap == 0
        self._granted = 0
        self._in_use: set[Path] = set()

    def shelf(
        self, name: str, shape: tuple[int, ...], dtype: type, in_memory: bool
    ) -> "CacheNamespace":
        """Return the arrays that were made in one way, which `name` is the signature of."""
        shelf = CacheNamespace(self, name, shape, np.dtype(dtype), in_memory)
        self._in_use.add(shelf.folder)
        with contextlib.suppress(OSError):
            os.utime(shelf.folder)
        return shelf

    def reserve(self, size: int) -> bool:
        if not self.full and self._granted < size:
            wanted = max(size, int(self.cap * RECOUNT_SHARE))
            self._granted = min(wanted, self._make_room(wanted))
            if self._granted < size:
                self.stop(f"it has reached runtime.cache_gb ({self.cap / 1e9:g}) or a full disk")
        self._granted -= size
        return not self.full

    def stop(self, reason: str) -> None:
        self.full = True
        log.warning(
            f"Nothing more is added to the cache: {reason}. The rest is recomputed, which is "
            "slower and gives the same results. FEDLENS_CACHE moves the cache."
        )

    def _make_room(self, wanted: int) -> int:
        self.create()
        shelves = []
        for folder in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if match := _SHELF_NAME.fullmatch(folder.name):
                    size = int(match[1]) * sum(1 for _ in os.scandir(folder))
                    shelves.append((folder.stat().st_mtime, size, folder))
        room = self.cap - sum(size for _, size, _ in shelves)
        for _, size, folder in sorted(shelves):
            if room < wanted and folder not in self._in_use:
                shutil.rmtree(folder, ignore_errors=True)
                room += size
        return min(room, shutil.disk_usage(self.folder).free - DISK_RESERVE_BYTES)

    def create(self) -> None:
        # Private: the entries are patients' pixels, or can be turned back into them.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)


class CacheNamespace:
    def __init__(
        self, cache: Cache, name: str, shape: tuple[int, ...], dtype: np.dtype, in_memory: bool
    ) -> None:
        self.entry_bytes = int(np.prod(shape)) * dtype.itemsize + 4
        self.folder = cache.folder / f"{name}-{self.entry_bytes}"
        self._cache, self._shape, self._dtype, self._in_memory = cache, shape, dtype, in_memory
        self._memory: dict[str, np.ndarray] = {}
        self._checked: dict[str, tuple[int, int, int]] = {}

    def __contains__(self, key: str) -> bool:
        """Return whether an entry is there; only `get` tells whether it is sound."""
        on_disk = os.path.exists  # Unlike Path.exists, it never raises.
        return key in self._memory or (self._cache.cap > 0 and on_disk(self.folder / key))

    def get(self, key: str) -> np.ndarray | None:
        if key in self._memory or self._cache.cap == 0:
            return self._memory.get(key)
        try:
            with (self.folder / key).open("rb", buffering=0) as file:
                content = np.empty(self.entry_bytes, np.uint8).data
                size, stat = file.readinto(content), os.fstat(file.fileno())
        except OSError:
            return None
        # The checksum costs more than the reading, and a study reads an entry many times.
        if self._checked.get(key) != (stamp := (size, stat.st_ino, stat.st_ctime_ns)):
            if stat.st_size != len(content) or _checksum(key, content[:-4]) != content[-4:]:
                with contextlib.suppress(OSError):
                    (self.folder / key).unlink()
                return None
            if time.time() - stat.st_ctime > SETTLE_SECONDS:
                self._checked[key] = stamp
        array = np.frombuffer(content[:-4], self._dtype).reshape(self._shape)
        self._remember(key, array)
        return array

    def put(self, key: str, array: np.ndarray) -> bool:
        """Keep the array if there is room, and say whether there was."""
        content = bytearray(array.astype(self._dtype, copy=False).tobytes())
        remembered = self._remember(key, np.frombuffer(content, self._dtype).reshape(self._shape))
        try:
            if not self._cache.reserve(self.entry_bytes):
                return remembered
            self._cache.create()
            with staged(self.folder / key) as scratch:
                scratch.write_bytes(content + _checksum(key, content))
        except FileNotFoundError:
            pass  # The cache was deleted under us; the next entry makes it again.
        except OSError as error:
            self._cache.stop(f"it cannot be written ({error.strerror})")
            return remembered
        return True

    def _remember(self, key: str, array: np.ndarray) -> bool:
        fits = self._in_memory and array.nbytes <= self._cache.memory_left
        if fits and key not in self._memory:
            self._memory[key] = array
            self._cache.memory_left -= array.nbytes
        return fits


def _checksum(key: str, content: bytearray | memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)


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
        """Return what was put for this file, unless it has changed since.

        Call it before reading.
        """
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
