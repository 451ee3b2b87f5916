"""Keeping each figure that a site reports over a least number of groups."""

from collections.abc import Iterator

import numpy as np
import pandas as pd


def reportable(rows: pd.DataFrame, least: int) -> pd.DataFrame:
    """Without the held-out images of a class that has too few groups in their split."""
    groups = rows.groupby(["split", "label"])["group"].transform("nunique")
    return rows[(groups >= least) | (rows["split"] == "train")]


def rounded(values: np.ndarray, bits: int) -> np.ndarray:
    """Many exact values of a loss, at different scales, would give the logits away."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2**bits), exponents - bits))


def cells(bins: np.ndarray, groups: np.ndarray, least: int) -> Iterator[np.ndarray]:
    """The rows of neighbouring bins, joined until they hold enough groups, from the lowest up."""
    order = np.argsort(bins, kind="stable")
    edges, seen = [0], set()
    for place, row in enumerate(order, 1):
        seen.add(groups[row])
        if len(seen) >= least and (place == len(order) or bins[order[place]] != bins[row]):
            edges.append(place)
            seen = set()
    # The last cell takes what is left over. With too few groups for one cell there is none.
    return iter(np.split(order, edges[1:-1]) if edges[1:] else ())


def coarse_histogram(bins: np.ndarray, groups: np.ndarray, least: int, size: int) -> np.ndarray:
    """A histogram that depends only on each cell's count and mean bin, or a lone one's spread.

    The counts are spread between the means. Left on them, the classes would overlap less than
    they do, and the AUC would come out too high.
    """
    found = [(bins[rows].mean() + 0.5, len(rows)) for rows in cells(bins, groups, least)]
    if not found:
        return np.zeros(size)
    means, counts = np.array(found).T
    # A lone cell has no neighbour to go by, and is spread evenly with its own deviation.
    reach = np.ptp(means) / (len(means) - 1) if len(means) > 1 else max(3**0.5 * bins.std(), 0.5)
    places = [max(means[0] - reach, 0), *means, min(means[-1] + reach, size)]
    below = [0, *(counts.cumsum() - counts / 2), counts.sum()]
    return np.diff(np.interp(np.arange(size + 1), places, below))
