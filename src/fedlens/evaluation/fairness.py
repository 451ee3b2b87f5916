"""Gaps between subgroups, at the model's operating point."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fedlens.evaluation.subgroups import RARE, UNKNOWN
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.scores import PooledScores

COLUMNS = ["column", "subgroup", "reference", "metric", "gap", "low", "high"]
OF_A_QUESTION = ("sensitivity", "specificity", "ppv")
OF_DECISIONS = (*OF_A_QUESTION, "mae", "bias")


def gap_table(
    by_column: Mapping[str, Mapping[str, PooledScores]], metrics: Sequence[str], question: str
) -> pd.DataFrame:
    """Compare each subgroup with the largest of its column."""
    rows = (row for column, parts in by_column.items() for row in _gaps(column, parts, metrics))
    return pd.DataFrame(rows, columns=COLUMNS).assign(question=question)


def _gaps(
    column: str, parts: Mapping[str, PooledScores], metrics: Sequence[str]
) -> Iterator[tuple[object, ...]]:
    named = [value for value in parts if value not in (RARE, UNKNOWN)]
    if reference := max(named, key=lambda value: parts[value].size[1], default=None):
        theirs = parts[reference].estimates
        for value in (value for value in parts if value != reference):
            for metric in metrics:
                gap = difference(parts[value].estimates[metric], theirs[metric])
                yield column, value, reference, metric, *gap


def difference(first: Estimate, second: Estimate) -> tuple[float, float, float]:
    """Return the difference of two groups' figures, with Newcombe's interval from their own."""
    below, above = np.abs([np.subtract(one.interval, one.value) for one in (first, second)]).T
    gap = first.value - second.value
    return gap, gap - np.hypot(below[0], above[1]), gap + np.hypot(above[0], below[1])
