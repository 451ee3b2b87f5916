"""Gaps between subgroups, at the model's operating point."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fedlens.evaluation.subgroups import RARE, UNKNOWN
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.scores import PooledScores
from fedlens.targets.target import Target

COLUMNS = ["column", "subgroup", "reference", "metric", "gap", "low", "high"]
OF_A_QUESTION = ("sensitivity", "specificity", "ppv")
OF_DECISIONS = (*OF_A_QUESTION, "mae", "bias")


Subgroups = Mapping[str, Mapping[str, PooledScores]]
"""By column and value."""


def named_subgroups(by_column: Subgroups) -> Iterator[tuple[str, PooledScores]]:
    return (
        (f"{c}: {value}", one) for c, parts in by_column.items() for value, one in parts.items()
    )


def all_gaps(
    target: Target, metric: str, whole: Subgroups, of_question: Callable[[str], Subgroups]
) -> pd.DataFrame:
    """Return the gaps of the whole target, and of each of its findings or cuts."""
    keys = [metric, *(key for key in OF_DECISIONS if key in target.metric_keys)]
    tables = [gap_table(whole, [*dict.fromkeys(keys)], "")]
    tables += [gap_table(of_question(name), OF_A_QUESTION, name) for name in target.questions]
    return pd.concat(tables, ignore_index=True)


def gap_table(by_column: Subgroups, metrics: Sequence[str], question: str) -> pd.DataFrame:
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
