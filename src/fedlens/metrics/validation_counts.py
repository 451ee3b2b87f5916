"""A site's validation results as counts, which add up to the pooled metrics.

A real site cuts each class into cells of a least number of whole groups. All that it says of the
spread of its scores comes from each cell's size, mean and deviation.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from scipy.special import expit

from fedlens.metrics.intervals import mean_over_problems
from fedlens.params.evaluate import Evaluate
from fedlens.targets.classification import (
    auc_from_counts,
    confusion_metrics,
    confusion_of,
    defined_mean,
    log_odds,
    losses,
    ranked_classes,
    ranking_metrics,
    ratio,
)
from fedlens.targets.metric import Cases, terms_of, values_of
from fedlens.targets.target import Target

# Even in asinh(log-odds): fine near the decision, and still apart for overconfident models.
BINS = 4096
_REACH = np.arcsinh(700.0)

Cells = Sequence[np.ndarray]
"""The rows of each."""


def score_bins(probabilities: np.ndarray, column: int) -> np.ndarray:
    places = np.arcsinh(log_odds(probabilities, column)) / _REACH
    return ((places + 1) / 2 * BINS).astype(int).clip(0, BINS - 1)


def bin_probabilities() -> np.ndarray:
    """Return the probability at the middle of each bin."""
    return _probabilities_at(np.arange(BINS) + 0.5)


def _probabilities_at(places: np.ndarray) -> np.ndarray:
    return expit(np.sinh((2 * places / BINS - 1) * _REACH))


def histograms(
    labels: np.ndarray,
    probabilities: np.ndarray,
    columns: Iterable[int],
    cells: Cells | None,
    step: int = 1,
) -> np.ndarray:
    """Count, for each class, the scores of the other classes' images and of its own.

    With cells, each `step` bins become one.
    """

    def counted(bins: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        if cells is None:
            return np.bincount(bins[chosen], minlength=BINS)
        return coarse_histogram(bins, [rows for rows in cells if chosen[rows[0]]], step)

    binned = ((score_bins(probabilities, column), labels == column) for column in columns)
    counts = np.array(
        [[counted(bins, ~in_class), counted(bins, in_class)] for bins, in_class in binned]
    )
    return counts.astype(np.min_scalar_type(len(labels)) if cells is None else np.float32)


def validation_counts(
    cases: Cases, target: Target, settings: Evaluate, groups: np.ndarray, least: int = 0
) -> dict[str, np.ndarray]:
    """Return a site's sums for each of the target's problems. `least` groups make a cell."""
    sums, metrics = dict[str, np.ndarray](), target.term_metrics(settings)
    for number, (has, problem) in enumerate(target.problems(cases)):
        own = {key: np.array(terms.sum()) for key, terms in terms_of(metrics, problem).items()}
        labels, probabilities, predicted, positive = problem
        if classes := probabilities.shape[1]:
            keys, columns = own_scores(labels, probabilities), ranked_classes(classes, positive)
            cells = class_cells(keys, labels, groups[has], least) if least else None
            own["confusion"] = confusion_of(labels, predicted, classes)
            own["loss"] = np.array(losses(labels, probabilities).sum())
            own["histogram"] = histograms(labels, probabilities, columns, cells)
        sums |= {f"{number}/{key}": array for key, array in own.items()}
    return sums


def validation_metrics(
    total: Mapping[str, np.ndarray], target: Target, settings: Evaluate
) -> dict[str, float]:
    """Return every metric from a total of `validation_counts`."""
    problems: dict[str, dict[str, np.ndarray]] = {}
    for key, array in total.items():
        number, _, name = key.partition("/")
        problems.setdefault(number, {})[name] = array
    metrics, by_problem = target.term_metrics(settings), []
    for sums in problems.values():
        values = values_of(metrics, sums)
        if "histogram" in sums:
            others, cases = np.moveaxis(sums["histogram"].astype(np.float64), 1, 0)
            ranked = ranking_metrics(others, cases, settings.at_specificity)
            ranked["auc"] = auc_from_counts(others, cases)
            values |= {name: defined_mean(by_class, axis=0) for name, by_class in ranked.items()}
            positive = target.column if target.is_exclusive else 1
            values |= confusion_metrics(sums["confusion"], positive, None, target.is_ordered)
            values["loss"] = ratio(sums["loss"], sums["confusion"].sum())
        by_problem.append(values)
    return mean_over_problems(by_problem, target)


def rounded(values: np.ndarray, bits: int) -> np.ndarray:
    """Many exact values of a loss, at different scales, would give the logits away."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2**bits), exponents - bits))


def own_scores(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each image's score for its true class, which orders it within that class."""
    scores = [log_odds(probabilities, column) for column in range(probabilities.shape[1])]
    return np.array(scores)[labels, np.arange(len(labels))]


def cells(keys: np.ndarray, groups: np.ndarray, least: int) -> Iterator[np.ndarray]:
    """Sort groups by their mean key, and cut their rows into bins of `least` groups or more."""
    member = np.unique(groups, return_inverse=True)[1]
    means = np.bincount(member, keys) / np.bincount(member)
    _, rank, tied = np.unique(means, return_inverse=True, return_counts=True)
    ends, held = [0], 0
    for place, count in enumerate(tied, 1):
        if (held := held + count) >= least:
            ends, held = [*ends, place], 0
    # The last cell takes what is left over. With too few groups for one cell there is none.
    number = np.searchsorted(ends[1:-1], rank[member], side="right")
    return (np.flatnonzero(number == cell) for cell in range(len(ends) - 1))


def class_cells(
    keys: np.ndarray, labels: np.ndarray, groups: np.ndarray, least: int, most: int | None = None
) -> Cells:
    """Cut each class into cells of `least` groups or more, and into `most` cells at most."""
    classes = (np.flatnonzero(labels == label) for label in np.unique(labels))
    return [
        in_class[rows]
        for in_class in classes
        for size in [max(least, math.ceil(len(set(groups[in_class])) / (most or math.inf)))]
        for rows in cells(keys[in_class], groups[in_class], size)
    ]


def coarse_histogram(bins: np.ndarray, cells: Cells, step: int = 1) -> np.ndarray:
    """Return each cell's count, spread evenly with its deviation.

    Left on their means, the classes would overlap less than they do, and the AUC be too high.
    """
    counts, edges = np.zeros(BINS // step), np.arange(0, BINS + 1, step)
    for rows in cells:
        counts += np.diff(np.interp(edges, _span(bins[rows], step), (0, len(rows))))
    return counts


def coarse_probabilities(probability: np.ndarray, cells: Cells, step: int = 1) -> np.ndarray:
    """Spread each cell's probabilities at even steps over its span, in the same order."""
    bins = score_bins(np.column_stack([1 - probability, probability]), 1)
    places = np.full(len(bins), BINS / 2)
    for rows in cells:
        steps = np.linspace(*_span(bins[rows], step), 2 * len(rows) + 1)[1::2]
        places[rows[np.argsort(bins[rows], kind="stable")]] = steps
    return _probabilities_at(places)


def _span(bins: np.ndarray, step: int) -> tuple[float, float]:
    middle, reach = bins.mean() + 0.5, max(3**0.5 * bins.std(), 0.5)
    low, high = max(middle - reach, 0), min(middle + reach, BINS)
    if step == 1:
        return low, high
    low = min(round(low / step), BINS // step - 1) * step
    return low, max(round(high / step) * step, low + step)
