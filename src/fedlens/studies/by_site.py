"""A study's cells at each site, since a pooled figure also rewards telling sites apart."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from fedlens.params.studies import Ablation
from fedlens.studies.cells import Cell
from fedlens.studies.summary import CellRuns, compare, levels

MOST_SITES = 12


def summarize_sites(
    settings: Ablation, finished: Mapping[Cell, CellRuns], reference_of: Mapping[Cell, Cell]
) -> pd.DataFrame:
    """A row for each site and cell that scored it. None with one site, or with too many."""
    sites = sorted({site for own in finished.values() for site in own.sites})
    views = {
        (site, cell): replace(own, site=site)
        for site in (sites if 1 < len(sites) <= MOST_SITES else [])
        for cell, own in finished.items()
        if site in own.sites
    }
    comparisons = sum(
        cell is not reference_of[cell] and (site, reference_of[cell]) in views
        for site, cell in views
    )
    rows = [
        {"site": site, **cell.labels, "cell": cell.name, **levels(own)}
        | compare(own, views.get((site, reference_of[cell])), settings, comparisons)
        for (site, cell), own in views.items()
    ]
    found = pd.DataFrame(rows)
    differences = ["difference", "difference_low", "difference_high", "paired_images"]
    return found.reindex(columns=list(dict.fromkeys([*found.columns, *differences])))
