"""Links between images that show one picture, and the sets that they form."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from fedlens.data.audit.duplicates import Link
from fedlens.data.images.scan import Sketches
from fedlens.storage.cache import index_path, write_index
from fedlens.storage.locations import runs_folder

# Raise this when the search would find other links.
SEARCH_VERSION = 3


def find_links(rows: pd.DataFrame, sketches: Sketches, across_sites: bool) -> list[Link]:
    """Remembered for as long as the images are the same."""
    images = rows[~rows["blank"]].sort_values(["digest", "site"]).drop_duplicates("digest")
    family = pd.factorize(images["site"])[0] if across_sites else np.arange(len(images))
    if len(set(family.tolist())) < 2:
        return []
    cached = index_path(
        SEARCH_VERSION, sketches.signature, images["digest"].tolist(), family.tolist()
    )
    # The links decide the split, so the project keeps its own copy, whatever befalls the cache.
    kept = runs_folder() / "manifests" / "duplicates" / cached.name
    if (links := _read(kept)) is None:
        if (links := _read(cached)) is None:
            from fedlens.data.audit.duplicates.search import search  # OpenCV is slow to import.

            write_index(cached, links := search(images, family, sketches))
        write_index(kept, links)
    return links


def _read(path: Path) -> list[Link] | None:
    try:
        return [Link(*link) for link in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError):
        return None


def duplicate_sets(rows: pd.DataFrame, links: Iterable[Link]) -> pd.Series:
    """Give each row a key that it shares with its duplicates, however long their chain.

    Blank images get no key: they would join patients who have nothing else in common.
    """
    sets = DisjointSet(rows["digest"].tolist())
    for link in links:
        if link.first in sets and link.second in sets:
            sets.merge(link.first, link.second)
    return rows["digest"].map(sets.__getitem__).mask(rows["blank"])
