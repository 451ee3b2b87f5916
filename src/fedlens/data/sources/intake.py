"""All sources read into one table, or one error that lists everything that is wrong."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.data.classes import one_spelling, relabelled, require_shared_names, sites_apart
from fedlens.data.covariates import require_other_than_label
from fedlens.data.images.intensity import Window
from fedlens.data.images.scan import Scanner, Sketches
from fedlens.data.manifest_file import DETAILS, MAIN, WORKING, read_manifest
from fedlens.data.names import word
from fedlens.data.outcomes import spelt_alike
from fedlens.data.sources.mask_labels import require_same_labels, with_mask_labels
from fedlens.data.sources.source import SourceData, read_source
from fedlens.data.splits import SPLITS
from fedlens.errors import DataError, listed, suggest
from fedlens.params.checks import require_sources
from fedlens.params.data import Data, Image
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
    cautions: list[str]
    left_out: dict[Path, str]
    inferred: dict[str, dict[str, Any]]
    """For each entry of `data.sites`, the params that would say how it was read."""
    window: Window | None
    has_masks_alone: bool


class MasksAloneError(Exception):
    """The images have masks and no classes, so they are to be read again as a study of masks."""


def read_sources(
    data: Data, sketches: Sketches, alone: bool = False, scanner: type[Scanner] = Scanner
) -> Intake:
    """Read every source.

    `alone`: there are other sites, so a class that `data.relabel` names may be absent here.
    """
    require_sources(data)
    require_other_than_label(data)
    sources, cautions = {}, []
    left_out: dict[Path, str] = {}
    named = [*(data.classes or ()), *data.relabel, *filter(None, [data.positive])]
    reading = partial(scanner, sketches=sketches)
    for name, settings in data.sites.items():
        sources[name] = read_source(name, settings, reading, named, data.target)
    has_masks_alone = all(source.has_masks_alone for source in sources.values())
    if has_masks_alone and "kind" not in data.target.model_fields_set:
        raise MasksAloneError
    if data.target.kind == "mask":
        sources = {name: with_mask_labels(source, data) for name, source in sources.items()}
    for name, source in sources.items():
        for note in source.folder.notes:
            log.info(f"{name}: {note}")
        for caution in source.folder.cautions:
            log.warning(f"{name}: {caution}")
            cautions.append(f"{name}: {caution}")
        left_out |= source.folder.left_out
    skipped = _refuse_or_skip(sources, data)
    if empty := [name for name, source in sources.items() if source.rows.empty]:
        raise DataError(f"No image of site '{empty[0]}' is left. Check data.skip and its relabel.")

    rows = pd.concat(_with_same_headings(sources.values()), ignore_index=True)
    rows["site"] = _one_name_for_each_site(rows["site"], sources, data)
    layout = pd.Series([s.layout for s in sources.values()]).repeat(
        [len(s.rows) for s in sources.values()]
    )
    layouts = dict(zip(rows["site"].tolist(), layout.tolist(), strict=True))
    inventory = signature(sorted(zip(rows["digest"], rows["label"], strict=True)))
    # An exported manifest has had data.relabel applied once already.
    may_lack = alone or "manifest" in layouts.values()
    key, are_findings = None if may_lack else "data.relabel", data.target.kind == "multilabel"
    if data.target.kind != "mask":
        rows = relabelled(rows, data.relabel, key, left_out, are_findings)
    if rows.empty:
        raise DataError("data.relabel drops every image. Keep at least two classes.")
    rows["label"] = spelt_alike(rows["label"], data)
    if (repeated := rows["image_id"].duplicated()).any():
        raise DataError(
            f"Two images have the id '{rows.loc[repeated, 'image_id'].iloc[0]}'. Clear or change "
            "it in the manifest."
        )
    if data.split.pin:
        rows["given"] = _pinned(rows, data.split.pin)
    if data.hold_out:
        rows["given"] = rows["given"].mask(_is_held_out(rows["site"], data.hold_out), "external")
    values = [column for column in rows if column not in (*MAIN, *DETAILS, *WORKING)]
    numbers = pd.DataFrame({column: _as_numbers(rows[column].astype("str")) for column in values})
    rows = rows.drop(columns=values).join(numbers)
    present = set(rows["site"])
    layouts = {site: name for site, name in layouts.items() if site in present}
    classes = {str(site): set(values) for site, values in rows.groupby("site")["label"]}
    if data.classes is None and data.target.kind == "classes":
        require_shared_names(classes)
    if data.classes is None and data.target.kind == "mask":
        require_same_labels(rows)
    if data.target.is_exclusive and (apart := sites_apart(classes)):
        log.warning(apart)
        cautions.append(apart)
    inferred = {name: {"layout": s.layout} | s.folder.inferred for name, s in sources.items()}
    rows = rows.reset_index(drop=True)
    window = shared_window({name: s.windows for name, s in sources.items()}, data.image)
    return Intake(
        rows, layouts, skipped, inventory, cautions, left_out, inferred, window, has_masks_alone
    )


def _with_same_headings(sources: Iterable[SourceData]) -> Iterator[pd.DataFrame]:
    """Make one site's `age at scan` and another's `age_at_scan` one column."""
    first: dict[str, str] = {}
    for rows in (source.rows for source in sources):
        theirs = rows.columns.difference([*MAIN, *DETAILS, *WORKING], sort=False)
        once = theirs[~theirs.map(word).duplicated(keep=False)]
        yield rows.rename(columns={name: first.setdefault(word(name), name) for name in once})


def _one_name_for_each_site(
    sites: pd.Series, sources: Mapping[str, SourceData], data: Data
) -> pd.Series:
    """Give each site one spelling.

    A sheet's `UCL` and `ucl` are one site. Two entries of `data.sites` never are.
    """
    is_entry = pd.concat([s.rows["site"] == name for name, s in sources.items()], ignore_index=True)
    merged = one_spelling(sites, data.sites).mask(is_entry, sites)
    for name, spellings in sites.groupby(merged).unique().items():
        if len(spellings) > 1:
            log.warning(f"{listed(sorted(spellings))} are taken for one site, {name}.")
    return merged


def _refuse_or_skip(sources: Mapping[str, SourceData], data: Data) -> list[str]:
    faults = {
        kind: [line for source in sources.values() for line in source.problems[kind]]
        for kind in _PROBLEMS
    }
    if refused := [kind for kind, lines in faults.items() if lines and kind not in data.skip]:
        summary = " and ".join(f"{len(faults[kind]):,} {_PROBLEMS[kind]}" for kind in refused)
        listing = "".join(f"\n  {line}" for kind in refused for line in faults[kind])
        remedies = (line for source in sources.values() for line in source.folder.remedies)
        raise DataError(
            f"{summary}:{listing}\nCorrect them, or leave them out with "
            f"data.skip=[{','.join((*data.skip, *refused))}]."
            + "".join(f"\n{line}" for line in remedies)
        )
    for kind, lines in faults.items():
        if lines:
            log.warning(
                f"Skipped: {len(lines):,} {_PROBLEMS[kind]}. cohort.audit.skipped lists them."
            )
    return [line for lines in faults.values() for line in lines]


def _is_held_out(sites: pd.Series, name: str) -> pd.Series:
    if not (chosen := sites == name).any():
        raise DataError(
            f"data.hold_out: there is no site '{name}'. {suggest(name, sites.unique())}"
        )
    return chosen


def _pinned(rows: pd.DataFrame, manifest: Path) -> pd.Series:
    """Apply a pinned split.

    An image is known by its content or else by its id, so it may be moved or saved anew.
    """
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
    """Ages become numbers; ids with leading zeros, and anything in common, stay text."""
    # 40,5 is a decimal; 1,234 could be that or a thousand.
    pointed = column.str.replace(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", regex=True)
    is_number = pointed.dropna().str.fullmatch(r"-?(0|[1-9][0-9]{0,11})(\.[0-9]+)?")
    return pd.to_numeric(pointed) if len(is_number) and is_number.all() else column


# Of the range of all images. Above it, one value is about as bright in each.
_LEAST_SHARE = 2 / 3


def shared_window(by_site: Mapping[str, Collection[Window]], settings: Image) -> Window | None:
    """Find the window that all images have by themselves, and stop where a site's differ widely.

    Such images may be dark and bright slices of one scanner, or come from two scanners.
    """
    if settings.window is not None:
        return None
    windows = {window for site_windows in by_site.values() for window in site_windows}
    for site, site_windows in by_site.items():
        narrowest = min(site_windows, key=_width, default=None)
        if narrowest and _width(narrowest) < _LEAST_SHARE * _width(_union(site_windows)):
            low, high = _union(windows)
            raise DataError(
                f"The images of site '{site}' have more than 8 bits, and their values span "
                f"different ranges: {narrowest[0]:g} to {narrowest[1]:g} in one, and "
                f"{_union(site_windows)[0]:g} to {_union(site_windows)[1]:g} in all. If each "
                "were scaled by itself, equal values would differ in brightness. If a value "
                "means the same in all, set "
                f"data.image.window=[{low:g},{high:g}], or a narrower window for more contrast. "
                "If it does not, set data.image.window=per_image."
            )
    return windows.pop() if len(windows) == 1 else None


def _union(windows: Collection[Window]) -> Window:
    return min(low for low, _ in windows), max(high for _, high in windows)


def _width(window: Window) -> float:
    return window[1] - window[0]
