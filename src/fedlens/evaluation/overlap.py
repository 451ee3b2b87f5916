"""Which of a new hospital's images a model has seen before."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from fedlens.data.audit.duplicates.links import duplicate_sets, find_links
from fedlens.data.images.scan import Sketches
from fedlens.data.patients import same_spelling
from fedlens.evaluation.stored_model import missing_files
from fedlens.experiments.received import Received
from fedlens.experiments.run import MANIFEST
from fedlens.models.bundle import DESCRIPTION, Bundle
from fedlens.params import Params
from fedlens.storage.cache import Cache
from fedlens.storage.moves import Moves

_SEEN = ("train", "val", "calibration")
_OTHERS = "the other sites'"


@dataclass(frozen=True)
class Overlap:
    rows: pd.DataFrame
    """The images to leave out. `seen` is the model's copy, where it is not just a patient's."""
    notes: list[str]

    @classmethod
    def of(cls, rows: pd.DataFrame, model: Received, params: Params) -> "Overlap":
        found = [*_seen_by(model)]
        notes = [note for _, note in found if note]
        tables = [table for table, _ in found if table is not None]
        if not tables:
            return cls(rows[:0].assign(seen=""), notes)
        seen, links = pd.concat(tables), []
        both = pd.concat([seen.assign(site="seen"), rows.assign(site="new")], ignore_index=True)
        both["blank"] = False
        if gone := missing_files(seen):
            notes.append(
                f"{len(gone):,} of the model's images are not on this machine, so only identical "
                "files were looked for, and not resized or cropped copies of them."
            )
        if params.data.duplicates == "near":
            sketches = Sketches(params.data.image.frame, Cache(params.runtime.cache_gb))
            links = find_links(both[~both["path"].isin(gone)], sketches, across_sites=True)
        keys = duplicate_sets(both, links).tolist()
        copies = dict(zip(keys, seen["path"], strict=False))
        rows = rows.assign(seen=[copies.get(key) for key in keys[len(seen) :]])
        is_out = rows["seen"].notna().groupby(rows["group"]).transform("any")
        notes.insert(0, _finding(rows["seen"].count(), is_out.sum(), len(seen)))
        ids = (set(same_spelling(table["patient"]).dropna()) for table in (seen, rows[~is_out]))
        if shared := set.intersection(*ids):
            notes.append(
                f"{len(shared):,} patient id(s) here were also in training. If they are the same "
                "people, leave them out: they flatter the figures."
            )
        return cls(rows[is_out], notes)


def _seen_by(
    model: Received, whose: str = "the model's"
) -> Iterator[tuple[pd.DataFrame | None, str]]:
    """Its run's images, then those of the model that it was adapted from, each with any caveat."""
    unchecked = (
        "Not checked for images that were in training: the list of {} images is not here. Make "
        "sure by other means that no patient is in both."
    )
    if (file := model.beside(MANIFEST)) is None:
        yield None, unchecked.format(whose)
        return
    manifest = Moves.of_project().table(pd.read_parquet(file))
    yield manifest[manifest["split"].isin(_SEEN)], ""
    origin = model.run and model.run.adapted_from
    if origin and (origin / DESCRIPTION).exists():
        yield from _seen_by(Received(Bundle.open(origin)), _OTHERS)
    elif origin or not model.run:  # A real site has its own manifest, and no summary.
        yield None, unchecked.format(_OTHERS)


def _finding(copies: int, left_out: int, seen: int) -> str:
    theirs = f"the {seen:,} that trained or tuned the model"
    if not copies:
        return f"No image is a copy of one of {theirs}."
    return (
        f"{copies:,} image(s) are copies of some of {theirs}. With their patients' other images, "
        f"{left_out:,} are left out."
    )
