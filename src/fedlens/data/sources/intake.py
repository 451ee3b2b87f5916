"""All sources read into one table, or one error that lists everything that is wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedlens.data.classes import one_spelling, relabelled
from fedlens.data.images.scan import Sketches
from fedlens.data.manifest_file import DETAILS, MAIN, read_manifest
from fedlens.data.sources.source import WORKING, SourceData, read_source
from fedlens.data.splits import SPLITS
from fedlens.errors import DataError, suggest
from fedlens.params.checks import require_sources
from fedlens.params.data import Data
from fedlens.progress import log
from fedlens.storage.files import signature

_PROBLEMS = {
    "unreadable": "file(s) cannot be read",
    "unmatched": "row(s) or image(s) cannot be matched",
}


@dataclass(frozen=True)
class Intake:
    rows: pd.DataFrame
    layouts: dict[str, str]
    skipped: list[str]
    inventory: str


def read_sources(data: Data, sketches: Sketches, alone: bool = False) -> Intake:
    """`alone`: there are other sites, so a class that `data.relabel` names may be absent here."""
    require_sources(data)
    sources = {}
    for name, settings in data.sites.items():
        sources[name] = source = read_source(name, settings, sketches)
        for note in source.notes:
            log.info(f"{name}: {note}")
    skipped = _refuse_or_skip(sources, data)
    if empty := [name for name, source in sources.items() if source.rows.empty]:
        raise DataError(f"No image of site '{empty[0]}' is left. Check data.skip and its relabel.")

    rows = pd.concat([source.rows for source in sources.values()], ignore_index=True)
    rows["site"] = one_spelling(rows["site"], data.sites)
    layout = pd.Series([s.layout for s in sources.values()]).repeat(
        [len(s.rows) for s in sources.values()]
    )
    layouts = dict(zip(rows["site"].tolist(), layout.tolist(), strict=True))
    inventory = signature(sorted(zip(rows["digest"], rows["label"], strict=True)))
    # An exported manifest has had data.relabel applied once already.
    may_lack = alone or "manifest" in layouts.values()
    rows = relabelled(rows, data.relabel, None if may_lack else "data.relabel")
    if rows.empty:
        raise DataError("data.relabel drops every image. Keep at least two classes.")
    preferred = (*(data.classes or ()), data.positive, *data.relabel.values())
    rows["label"] = one_spelling(rows["label"], preferred)
    if (repeated := rows["image_id"].duplicated()).any():
        raise DataError(
            f"Two images have the id '{rows.loc[repeated, 'image_id'].iloc[0]}'. Clear or change "
            "it in the manifest."
        )
    if data.split.pin:
        rows["given"] = _pinned(rows, data.split.pin)
    if data.hold_out:
        rows["given"] = rows["given"].mask(_is_held_out(rows["site"], data.hold_out), "external")
    for column in rows.columns.difference([*MAIN, *DETAILS, *WORKING]):
        rows[column] = _as_numbers(rows[column].astype("str"))
    present = set(rows["site"])
    layouts = {site: name for site, name in layouts.items() if site in present}
    return Intake(rows.reset_index(drop=True), layouts, skipped, inventory)


def _refuse_or_skip(sources: Mapping[str, SourceData], data: Data) -> list[str]:
    found = {
        kind: [line for source in sources.values() for line in source.problems[kind]]
        for kind in _PROBLEMS
    }
    if refused := [kind for kind, lines in found.items() if lines and kind not in data.skip]:
        summary = " and ".join(f"{len(found[kind]):,} {_PROBLEMS[kind]}" for kind in refused)
        listing = "".join(f"\n  {line}" for kind in refused for line in found[kind])
        raise DataError(
            f"{summary}:{listing}\nCorrect them, or leave them out with "
            f"data.skip=[{','.join((*data.skip, *refused))}]."
        )
    for kind, lines in found.items():
        if lines:
            log.warning(
                f"Skipped: {len(lines):,} {_PROBLEMS[kind]}. cohort.audit.skipped lists them."
            )
    return [line for lines in found.values() for line in lines]


def _is_held_out(sites: pd.Series, name: str) -> pd.Series:
    if not (chosen := sites == name).any():
        raise DataError(
            f"data.hold_out: there is no site '{name}'. {suggest(name, sites.unique())}"
        )
    return chosen


def _pinned(rows: pd.DataFrame, manifest: Path) -> pd.Series:
    """An image is known by its content or else by its id, so it may be moved or saved anew."""
    records = [record.cells for record in read_manifest(manifest, ("image_id", "digest", "split"))]
    splits = pd.Series(index=rows.index, dtype="str")
    for key in ("digest", "image_id"):
        known = {cells[key]: cells["split"] for cells in records if cells["split"] in SPLITS}
        splits = splits.fillna(rows[key].map(known).astype("str"))
    if splits.isna().all():
        raise DataError(f"{manifest} has none of these images. Correct data.split.pin.")
    is_held_out_whole = rows["given"].notna() & ~rows["given"].isin(SPLITS)
    return splits.mask(is_held_out_whole).fillna(rows["given"])


def _as_numbers(column: pd.Series) -> pd.Series:
    """Ages become numbers; ids with leading zeros, and anything in smoothing, stay text."""
    # 40,5 is a decimal; 1,234 could be that or a thousand.
    pointed = column.str.replace(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", regex=True)
    is_number = pointed.dropna().str.fullmatch(r"-?(0|[1-9][0-9]{0,11})(\.[0-9]+)?")
    return pd.to_numeric(pointed) if len(is_number) and is_number.all() else column
