"""From a key in a sheet to the images that it means."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from fedlens.data.images.formats import without_suffix
from fedlens.data.names import folded, side_name, without_zeros

Parts = tuple[str, ...]
Known = Mapping[Path, Mapping[str, str | None]]
"""What each image says of itself: its patient, accession, study, laterality, site and split."""

KEY_KINDS = ("file", "study", "accession", "patient", "folder")
"""From the most specific."""


def side_shown(path: Path, header: Mapping[str, str]) -> str | None:
    """Return the side that an image's header gives, or else its name."""
    in_name = set(map(side_name, re.split(r"[\W_]+", path.stem))) & {"L", "R"}
    return side_name(header.get("laterality", "")) or (in_name.pop() if len(in_name) == 1 else None)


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
        self._files = paths if isinstance(paths, FileTails) else FileTails(paths, root)
        names = [self._files.parts(key)[-1] for key in keys]
        self._by_number = IdMatcher(self._files.stems, names)
        # Images are often converted to another format, and their sheet is not.
        self._any_suffix = bool(names) and self._files.names.isdisjoint(names)

    def __call__(self, key: str) -> list[Path]:
        *folders, name = self._files.parts(key)
        if name not in self._files.names:
            name = without_suffix(name) if self._any_suffix else name
            if not self._files.has(name) and (alike := self._by_number(name)):
                name = self._files.stems[alike[0]]
        return self._files.find((*folders, name))


class FileTails:
    """Files by the ends of their paths, so that many of one name are found as fast as one."""

    def __init__(self, paths: Iterable[Path], root: Path) -> None:
        self._by_tail: dict[Parts, list[Path]] = defaultdict(list)
        self._by_whole: dict[Parts, list[Path]] = defaultdict(list)
        self.names: set[str] = set()
        self.stems: dict[Path, str] = {}
        for path in paths:
            folders = tuple(map(folded, path.parts[len(root.parts) : -1]))
            self.names.add(name := folded(path.name))
            # nnU-Net adds the number of the channel to each case's name.
            channel = "_0000" if folded(path.parent.name) in ("imagestr", "imagests") else ""
            self.stems[path] = stem = folded(path.stem).removesuffix(".nii").removesuffix(channel)
            for last in {name, folded(path.stem), stem}:
                self._by_whole[*folders, last].append(path)
                for start in range(len(folders) + 1):
                    self._by_tail[*folders[start:], last].append(path)

    def __iter__(self) -> Iterator[Path]:
        return iter(self.stems)

    def has(self, name: str) -> bool:
        return (name,) in self._by_tail

    def parts(self, key: str) -> list[str]:
        """Split a key into folders and a name, without what a URL or a labelling tool adds."""
        parts = _parts(key)
        if parts[-1] in self.names or not re.search(r"[-?%]", key):
            return parts
        # Label Studio serves local files as `?d=path`, and stores uploads as `1a2b3c4d-name`.
        *folders, name = _parts(unquote(key.rpartition("/?d=")[2].partition("?")[0]))
        if name in self.names:
            return [*folders, name]
        upload = re.fullmatch(r"[0-9a-f]{8}-(.+\.\w+)", name)
        return [self._uploaded[upload[1]]] if upload and upload[1] in self._uploaded else parts

    @cached_property
    def _uploaded(self) -> dict[str, str]:
        """Each name as an upload spells it, where no other name is spelt the same."""
        spelt = defaultdict(list)
        for name in self.names:
            spelt[re.sub(r"[^-\w.]", "", name.replace(" ", "_"))].append(name)
        return {key: names[0] for key, names in spelt.items() if len(names) == 1}

    def find(self, key: Parts) -> list[Path]:
        """Return those that share the most folders with it.

        `a/1.png` must never label `b/1.png`.
        """
        shorter = (self._by_whole.get(key[start:]) for start in range(1, len(key)))
        return self._by_tail.get(key) or next(filter(None, shorter), [])


class FolderMatcher:
    """By the name or path of a folder, at any depth above the images."""

    def __init__(self, paths: Iterable[Path], root: Path) -> None:
        self.images: dict[Path, list[Path]] = defaultdict(list)
        for path in paths:
            for folder in path.parents[: max(0, len(path.parts) - len(root.parts) - 1)]:
                self.images[folder].append(path)
        self._by_tail: dict[Parts, list[Path]] = defaultdict(list)
        self._by_whole: dict[Parts, list[Path]] = defaultdict(list)
        for folder in self.images:
            parts = tuple(without_zeros(folded(part)) for part in folder.parts[len(root.parts) :])
            self._by_whole[parts].append(folder)
            for start in range(len(parts)):
                self._by_tail[parts[start:]].append(folder)

    def folders(self, key: str) -> list[Path]:
        parts = tuple(map(without_zeros, _parts(key)))
        shorter = (self._by_whole.get(parts[start:]) for start in range(1, len(parts)))
        matches = self._by_tail.get(parts) or next(filter(None, shorter), [])
        return [folder for folder in matches if folded(folder.name) == _parts(key)[-1]] or matches

    def __call__(self, key: str) -> list[Path]:
        return [path for folder in self.folders(key) for path in self.images[folder]]


class ImageIndex:
    """A folder's images, by each kind of key."""

    def __init__(self, known: Known, root: Path) -> None:
        self.known, self._root, self._files = known, root, FileTails(known, root)
        self.by_folder = FolderMatcher(known, root)
        folders = [folded(folder.name) for folder in self.by_folder.images]
        ids = {"folder": folders, "file": self._files.stems.values()} | {
            kind: [folded(fields.get(kind) or "") for fields in known.values()]
            for kind in KEY_KINDS[1:-1]
        }
        self._loose = {kind: set(map(without_zeros, values)) - {""} for kind, values in ids.items()}

    def __len__(self) -> int:
        return len(self.known)

    def matcher(self, kind: str, keys: Iterable[str]) -> Callable[[str], list[Path]]:
        if kind == "file":
            return FileMatcher(self._files, self._root, keys)
        if kind == "folder":
            return self.by_folder
        return IdMatcher({path: fields.get(kind) for path, fields in self.known.items()}, keys)

    def matching(self, values: Collection[str], kinds: Iterable[str] = KEY_KINDS) -> set[str]:
        """Return those that may name an image. It is quick enough to try on every column."""
        matched = set()
        for kind in kinds:
            for value in values if self._loose[kind] else ():
                name = self._files.parts(value)[-1] if kind in ("file", "folder") else folded(value)
                forms = {without_zeros(name), without_zeros(without_suffix(name))}
                if forms & self._loose[kind] or (kind == "file" and name in self._files.names):
                    matched.add(value)
        return matched

    def reached(self, kind: str, values: Collection[str]) -> set[Path] | None:
        """Return the images that these keys would label. None if no key finds any."""
        if not (keys := self.matching(values, [kind])):
            return None
        matches = list(filter(None, map(self.matcher(kind, values), keys)))
        sure = (paths for paths in matches if kind != "file" or len(paths) == 1)
        return set().union(*sure) if matches else None


def _parts(key: str) -> list[str]:
    return [part for part in re.split(r"[\\/]+", folded(key)) if part not in ("", ".", "..")] or [
        ""
    ]
