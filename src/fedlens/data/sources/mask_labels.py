"""In a study of masks: which labels a source's masks have, and what they are called."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedlens.data.classes import require_known
from fedlens.data.groups import STRATUM
from fedlens.data.images.label_maps import NEAR, Value, entries_digest, read_label_map
from fedlens.data.images.mask_files import HIGHEST_NUMBER
from fedlens.data.images.scan import in_threads
from fedlens.data.images.true_masks import value_text
from fedlens.data.names import same_name
from fedlens.data.sources.layouts.base import Folder
from fedlens.data.sources.source import SourceData
from fedlens.errors import DataError, listed
from fedlens.params.data import Data
from fedlens.storage.cache import FileIndex
from fedlens.storage.columns import MASK_LABELS
from fedlens.targets.findings import NO_FINDING, findings_text, split_findings

LESION = "lesion"
"""The label of masks that have only one."""
# Raise this when `read_label_map` would find other values.
_VERSION = 2
_YES, _LATER_NUMBERS = {"1", "255", "65535", LESION}, set(map(str, range(2, HIGHEST_NUMBER + 1)))
_COLOURS = {
    (255, 0, 0): "red", (0, 255, 0): "green", (0, 0, 255): "blue",
    (255, 255, 0): "yellow", (255, 0, 255): "magenta", (0, 255, 255): "cyan",
}  # fmt: skip


class _Facts(NamedTuple):
    digest: str
    frames: int
    values: list[Value]
    is_exact: bool


def with_mask_labels(source: SourceData, data: Data) -> SourceData:
    """Give each row the labels of its mask. Any class that it had becomes a subgroup."""
    folder, facts = source.folder, _read_masks(source.rows, source.folder)
    rows, names = source.rows.loc[list(facts)], _names(list(facts.values()), folder, data)
    labels = [{value_text(value): names[value] for value in one.values} for one in facts.values()]
    described = [
        json.dumps({"digest": one.digest, "frames": one.frames, "labels": own})
        for one, own in zip(facts.values(), labels, strict=True)
    ]
    texts = [findings_text(in_order({*filter(None, own.values())})) for own in labels]
    label, strata = pd.Series(texts, rows.index, "str"), pd.Series("", rows.index, "str")
    is_renamed = data.relabel or data.classes or folder.source.relabel
    if source.layout == "manifest" and not (folder.has_classes or is_renamed):
        _require_as_exported(labels_in(rows["label"]), labels_in(texts))
    if folder.has_classes and rows["label"].nunique() > 1:
        rows, strata = rows.assign(**{"class": rows.get("class", rows["label"])}), rows["label"]
    strata += label.eq(NO_FINDING).map({True: " empty", False: ""})
    rows = rows.assign(label=label, **{MASK_LABELS: described, STRATUM: strata})
    return replace(source, rows=rows)


def in_order(labels: Collection[str]) -> tuple[str, ...]:
    """Sort labels, with 2 before 10."""
    return tuple(sorted(labels, key=lambda name: name.casefold().zfill(9 * name.isdecimal())))


def labels_in(texts: Collection[str]) -> tuple[str, ...]:
    return in_order({name for text in set(texts) for name in split_findings(text)[0]})


def require_same_labels(rows: pd.DataFrame) -> None:
    """Stop where a site lacks a label: it may have another value there, or was never drawn."""
    by_site = {site: labels_in(texts) for site, texts in rows.groupby("site")["label"]}
    if len(set(filter(None, by_site.values()))) > 1:
        told = listed([f"{site} ({listed(labels)})" for site, labels in by_site.items()])
        raise DataError(
            f"The sites' masks have different labels: {told}. Give them the same names with each "
            f"site's relabel, or join them all with data.target.kind=mask data.classes=[{LESION}]. "
            "If a site has no case of some label, list them all in data.classes."
        )


def _require_as_exported(exported: Sequence[str], found: Sequence[str]) -> None:
    if exported != found:
        raise DataError(
            f"The manifest has the labels {listed(exported)}, and its masks {listed(found)}. Give "
            "the data.relabel and data.classes that it was exported with, or list the masks' own "
            "labels in data.classes."
        )


def _read_masks(rows: pd.DataFrame, folder: Folder) -> dict[int, _Facts]:
    """Return the facts of each row's masks, and refuse the images whose masks cannot be used."""
    frame = folder.scanner.frame
    index = FileIndex("mask labels", _VERSION, str(folder.root), frame)

    def read(row: Any) -> _Facts | DataError:
        if pd.isna(row.masks):
            return DataError("it has no mask; if it shows nothing, give it an empty one")
        try:
            entries, image = row.masks.split("|"), Path(row.path)
            digest, known = entries_digest(entries), index.get(image)
            if known and known[0] == digest:
                return _Facts(digest, known[1], [*map(tuple, known[2])], known[3])
            found = read_label_map(image, entries, (row.width, row.height), frame)
        except DataError as error:
            return error
        index.put(image, facts := _Facts(digest, len(found.numbers), *found[1:]))
        return facts

    records, usable = list(rows.itertuples()), {}
    for row, result in zip(records, in_threads(read, records, "Reading masks"), strict=True):
        if isinstance(result, DataError):
            folder.refuse(Path(row.path), reason := str(result).removesuffix("."))
            folder.left_out[Path(row.path)] = reason
        else:
            usable[row.Index] = result
    index.save()
    return usable


def _names(facts: Sequence[_Facts], folder: Folder, data: Data) -> dict[Value, str | None]:
    """Name each value. None makes it ground."""
    meant = _without_shades(facts)
    names: dict[Value, str | None] = {value: _name(same) for value, same in meant.items()}
    present = {name for name in names.values() if name}
    # A 2 by itself is one of several labels. A 1 and a 255 that never meet are both just "yes".
    is_binary = present <= _YES and all(len(one.values) < 2 for one in facts)
    is_single = len(present) == 1 and not present & _LATER_NUMBERS
    if (is_binary or is_single) and not set(map(same_name, present)) & folder.classes:
        names, present = dict.fromkeys(names, LESION), {LESION}
    require_known(folder.source.relabel, present, f"data.sites.{folder.name}.relabel")
    listed_names = {name: name for name in data.classes or ()}
    for mapping in (folder.source.relabel, data.relabel, listed_names):
        names = {value: name and _renamed(name, mapping) for value, name in names.items()}
    if data.classes and len(data.classes) == 1 and data.classes[0] not in names.values():
        names = {value: name and data.classes[0] for value, name in names.items()}
    if odd := [n for n in names.values() if n and split_findings(n) != ([n], [])]:
        raise DataError(f"A label cannot be called '{odd[0]}'. To make it ground, relabel it null.")
    return names


def _renamed(name: str, mapping: Mapping[str, str | None]) -> str | None:
    return {same_name(old): new for old, new in mapping.items()}.get(same_name(name), name)


def _without_shades(facts: Sequence[_Facts]) -> dict[Value, Value]:
    """Take each value that was found among shades for a commoner one near it."""
    counts = Counter(value for one in facts for value in one.values)
    exact = {value for one in facts if one.is_exact for value in one.values}
    meant = {value: value for value in exact if value}
    for value in sorted(counts.keys() - meant.keys() - {()}, key=lambda v: (-counts[v], v)):
        near = (one for one in meant.values() if np.abs(np.subtract(one, value)).max() <= NEAR)
        meant[value] = next(near, value)
    if () in counts:  # A region with no value of its own has the commonest label.
        meant[()] = meant[max(meant, key=lambda v: (counts[v], v))] if meant else ()
    return meant


def _name(value: Value) -> str:
    if len(value) < 3:
        return value_text(value) or LESION
    near = (name for rgb, name in _COLOURS.items() if np.abs(np.subtract(rgb, value)).max() <= NEAR)
    return next(near, "rgb-" + "-".join(map(str, value)))
