"""What a report says of real sites, of which it knows only what they declared."""

from collections.abc import Iterator

import pandas as pd

from fedlens.data.splits import RANKED_SPLITS
from fedlens.errors import listed
from fedlens.evaluation.evidence import Roster
from fedlens.report.section import Section
from fedlens.report.table import Table, on_synthetic


def cohort(roster: Roster, synthetic: bool) -> Section:
    splits = [split for split in RANKED_SPLITS if roster.holding(split)]
    rows = pd.DataFrame(
        {"site": name}
        | {s: f"{f.images[s]:,} ({f.groups[s]:,})" if s in f.images else "none" for s in splits}
        | {"patient ids": "yes" if f.has_ids else "no", "minimum count": f.min_count}
        for name, f in roster.sites.items()
    )
    notes = (
        "A group is a patient, joined with any duplicates of their images.",
        "Each site audits its own data with fedlens site check, and keeps the findings.",
    )
    title = f"Images (groups) by site and split{on_synthetic(synthetic)}"
    return Section("Cohort", {"flow": Table(title, rows, notes)})


def data_sentences(roster: Roster, classes: str, synthetic: bool) -> Iterator[str]:
    images = sum(map(roster.images, RANKED_SPLITS))
    yield (
        f"We used {images:,} {'synthetic ' * synthetic}images at {len(roster.sites)} site(s), "
        f"{listed(list(roster.sites), 20)}, in the classes {classes}."
    )
    joined = "each patient's images and " * roster.has_ids
    yield (
        f"Each site joined {joined}its duplicates, which gave "
        f"{sum(map(roster.groups, RANKED_SPLITS)):,} groups that no split divided."
    )
