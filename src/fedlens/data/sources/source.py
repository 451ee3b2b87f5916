"""One entry of `data.sites`, read into rows. Faults are collected, so that all can be reported."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.data.classes import relabelled
from fedlens.data.images.masks import crop_around, marked_box
from fedlens.data.images.scan import Facts, Scanner, Sketches
from fedlens.data.manifest_file import DETAILS, MAIN
from fedlens.data.names import folded
from fedlens.data.patients import patient_of
from fedlens.data.sources.download import fetch
from fedlens.data.sources.layouts import LAYOUTS, choose_layout
from fedlens.data.sources.layouts.base import Folder, Sample
from fedlens.data.sources.masks import with_masks
from fedlens.errors import DataError
from fedlens.params.source import Source
from fedlens.storage.files import archive_of

WORKING = ("given", "blank", "study", "fold", "duplicate")
"""Columns that only the preparation needs."""
_TEXT = (*MAIN, "masks", "crop", "digest", "format", "given", "study")
_HELD_OUT_SPLIT = {"test": "external", "calibration": "calibration"}


@dataclass(frozen=True)
class SourceData:
    rows: pd.DataFrame
    layout: str
    notes: list[str]
    problems: dict[str, list[str]]
    """By their name in `data.skip`."""


def read_source(name: str, source: Source, sketches: Sketches) -> SourceData:
    root = _root(name, source)
    folder = Folder(root, source, Scanner(root, sketches))
    layout = choose_layout(folder, source.layout)
    samples = with_masks(folder, LAYOUTS[layout].read(folder))
    cropping = source.crop_margin is not None
    facts = folder.scanner.scan(
        [sample.path for sample in samples]
        + [mask for sample in samples for mask in sample.masks if cropping and not archive_of(mask)]
    )
    folder.report_masks(
        [
            f"{sample.path}: its lesion lies outside it; give the image's own pixels"
            for sample in samples
            if sample.path in facts and None in _shape_entries(sample, facts[sample.path])
        ]
    )
    records = []
    for sample in (sample for sample in samples if sample.path in facts):
        record = _record(name, folder, sample, facts, is_manifest=layout == "manifest")
        if source.patient_pattern and record["patient"] is None:
            folder.unmatched.append(f"{sample.path}: patient_pattern does not match its name")
        else:
            records.append(record)
    unreadable = [f"{path}: {reason}" for path, reason in folder.scanner.unreadable.items()]
    if not (records or unreadable or folder.unmatched):
        raise DataError(
            f"There are no images in {root}. Name a folder that holds one folder of images for "
            "each class; unpack any archive first."
        )
    rows = pd.DataFrame(records) if records else pd.DataFrame(columns=[*MAIN, *DETAILS, *WORKING])
    rows = rows.astype(dict.fromkeys(_TEXT, "str") | {"blank": bool, "width": int, "height": int})
    if records:
        key = None if layout == "manifest" else f"data.sites.{name}.relabel"
        rows = relabelled(rows, source.relabel, key)
    notes = folder.notes + _notes(rows, folder, cropping)
    return SourceData(
        rows, layout, notes, {"unreadable": unreadable, "unmatched": folder.unmatched}
    )


def _root(name: str, source: Source) -> Path:
    if source.synthetic is not None:
        from fedlens.data.sources.phantom import (
            generate_site,
        )  # SciPy's filters are slow to import.

        return generate_site(name, source.synthetic)
    return source.path or fetch(str(source.download))


def _record(
    name: str, folder: Folder, sample: Sample, facts: Mapping[Path, Facts], is_manifest: bool
) -> dict[str, Any]:
    own, source, columns = facts[sample.path], folder.source, dict(sample.columns)
    stated = (
        {key: columns.pop(key, None) for key in ("image_id", "group", "client", "crop")}
        if is_manifest
        else {}
    )
    if source.splits == "redraw":
        given = sample.split if sample.split in _HELD_OUT_SPLIT.values() else None
        stated["client"] = None
    else:
        given = sample.split
    crop, shapes = stated.get("crop"), list(filter(None, _shape_entries(sample, own)))
    if source.crop_margin is not None:
        unscanned = [*map(str, filter(archive_of, sample.masks)), *shapes]
        boxes = [facts[mask].marked for mask in sample.masks if mask in facts]
        boxes += [marked_box(entry, own.width, own.height, None) for entry in unscanned]
        crop = crop_around(boxes, source.crop_margin)
    within = (
        sample.path.parts[len(folder.root.parts) :] if not is_manifest else sample.path.parts[1:]
    )
    return {
        "image_id": stated.get("image_id") or "/".join((name, *(within or [sample.path.name]))),
        "path": str(sample.path),
        "site": sample.site or name,
        "label": sample.label,
        "patient": patient_of(sample.path, source, sample.patient, own.header),
        "group": stated.get("group"),
        "split": None,
        "client": stated.get("client"),
        "masks": "|".join([*map(str, sample.masks), *shapes]) or None,
        "crop": crop,
        "digest": own.digest,
        "format": own.format,
        "width": own.width,
        "height": own.height,
        "given": _HELD_OUT_SPLIT.get(source.role, given),
        "blank": own.blank,
        "study": own.header.get("study"),
    } | {_own_column(key): value or None for key, value in columns.items()}


def _shape_entries(sample: Sample, own: Facts) -> list[str | None]:
    return [shape.entry(own.width, own.height) for shape in sample.shapes]


def _own_column(name: str) -> str:
    """A user's column, under a name that none of ours can have."""
    name = folded(name)
    taken = name in (*MAIN, *DETAILS, *WORKING, "format_version") or name.startswith("p_")
    return f"sheet_{name}" if taken else name


def _notes(rows: pd.DataFrame, folder: Folder, cropping: bool) -> list[str]:
    notes = []
    if documents := len(folder.scanner.documents):
        notes.append(f"{documents:,} DICOM documents hold no image, and are left out.")
    if cropping and len(rows):
        if rows["crop"].isna().all():
            raise DataError(
                f"crop_margin is set, but no image in {folder.root} has a mask with a mark. "
                "Put x_mask.png beside x.png, or remove crop_margin."
            )
        whole = int(rows["crop"].isna().sum())
        notes.append(f"Images are cropped to their masks; {whole:,} without one stay whole.")
    return notes
