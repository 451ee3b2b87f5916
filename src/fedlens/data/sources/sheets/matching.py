"""From a key in a sheet to the images that it means."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedlens.data.names import folded, without_zeros

Parts = tuple[str, ...]


class IdMatcher:
    """By an id. Leading zeros may be lost, unless two ids differ only in them."""

    def __init__(self, ids: Mapping[Path, str | None], keys: Iterable[str]) -> None:
        self._exact: dict[str, list[Path]] = defaultdict(list)
        for path, value in ids.items():
            if value:
                self._exact[folded(value)].append(path)
        self._loose: dict[str, list[str]] = defaultdict(list)
        for value in self._exact.keys() - {folded(key) for key in keys}:
            self._loose[without_zeros(value)].append(value)

    def __call__(self, key: str) -> list[Path]:
        if folded(key) in self._exact:
            return self._exact[folded(key)]
        alike = self._loose.get(without_zeros(folded(key)), [])
        return self._exact[alike[0]] if len(alike) == 1 else []


class FileMatcher:
    """By a name or path, with or without its extension, from this machine or another."""

    def __init__(self, paths: Iterable[Path], root: Path, keys: Iterable[str]) -> None:
        self._depth = len(root.parts)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            self._by_name[folded(path.name)].append(path)
            self._by_stem[folded(path.stem)].append(path)
        stems = {path: stem for stem, same in self._by_stem.items() for path in same}
        self._by_number = IdMatcher(stems, keys)

    def __call__(self, key: str) -> list[Path]:
        *folders, name = [p for p in re.split(r"[\\/]+", folded(key)) if p not in (".", "..")] or [
            ""
        ]
        named = self._by_name.get(name) or self._by_stem.get(name) or self._by_number(name)
        fits = {path: self._shared_folders(tuple(filter(None, folders)), path) for path in named}
        best = max(fits.values(), default=-1)
        return [path for path, fit in fits.items() if fit == best >= 0]

    def _shared_folders(self, folders: Parts, path: Path) -> int:
        """-1 if they contradict: `a/1.png` must never label `b/1.png`."""
        own = tuple(map(folded, path.parts[self._depth : -1]))
        shared = min(len(own), len(folders))
        return shared if own[len(own) - shared :] == folders[len(folders) - shared :] else -1
