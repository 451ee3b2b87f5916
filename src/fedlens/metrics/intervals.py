"""Estimates with 95% intervals, from a bootstrap that resamples whole groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy import special

from fedlens.metrics.bounds import (
    FEWEST_GROUPS,
    Interval,
    IntervalModel,
    Z,
    bases,
    counted,
    satterthwaite,
    share_bases,
)
from fedlens.params.evaluate import DEFAULT_SPECIFICITY, Evaluate
from fedlens.seeds import generator
from fedlens.targets.classes import Classes
from fedlens.targets.classification import (
    confusion_of,
    mean_by_name,
    weighted_auc,
    weighted_metrics,
)
from fedlens.targets.metric import METRIC_NAMES, Cases, Criterion, Metric, terms_of, values_of
from fedlens.targets.target import Target

FOLD = "Fold"
"""Under cross-validation, a column that says whose model scored each row."""
_RESAMPLES_AT_ONCE = 100
_NUDGE = 1e-4
# Two models can differ on a patient who is not in the sample: by about this much, in deviation.
UNSEEN_DIFFERENCE = 0.12
# Under cross-validation two patients each train the model that scores the other, so what they add
# to each other's error counts twice, and a bootstrap sees it once. The true variance thus lies
# between the bootstrap's, for a stable model, and twice that, for one that is all noise.
FOLD_WIDENING = 1.55**0.5
# What is stable in two models largely cancels in their difference.
_FOLD_WIDENING_OF_A_DIFFERENCE = 1.85**0.5


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: np.ndarray
    """The metric in each resample; NaN where it is undefined."""
    basis: IntervalModel | None = None
    """None for a difference or a plain mean, which gets Student's interval."""
    groups: float = np.inf
    """Those that limit what can be said of it."""
    unseen: float = 0
    """Of a difference, the variance that no resample can show."""
    limits: Interval = (-np.inf, np.inf)
    bounds: Interval | None = None
    """The interval, where it comes from a method of its own."""
    widening: float = 1
    """The multiple of the standard error that folds with shared training images call for."""
    linear: np.ndarray | None = None
    """Of an AUC: the part of each resample's change that is linear in the patients' weights."""

    @property
    def variance(self) -> float:
        defined = self.draws[~np.isnan(self.draws)]
        return float(defined.var(ddof=1)) if len(defined) > 1 else np.nan

    @property
    def standard_error(self) -> float:
        """The bootstrap's is too small with few groups."""
        measured = self.widening**2 * self.variance / (1 - 1 / max(self.groups, 2))
        return float(np.sqrt(measured + self.unseen))

    @property
    def interval(self) -> Interval:
        return self.bounds or self.at(Z)

    @property
    def p_value(self) -> float:
        """The two-sided p of a difference. It is below 0.05 just where the interval lacks 0."""
        if self.value == 0:
            return 1.0
        with np.errstate(divide="ignore"):
            statistic = -abs(np.float64(self.value)) / self.standard_error
        return float(2 * special.stdtr(max(self.groups - 1, 1), statistic))

    def at(self, z: float) -> Interval:
        """Return the interval that reaches this many normal deviations."""
        if self.basis:
            return self.basis.interval(self.value, self.variance, z * self.widening)
        reach = special.stdtrit(max(self.groups - 1, 1), special.ndtr(z)) * self.standard_error
        low, high = np.clip([self.value - reach, self.value + reach], *self.limits)
        return float(low), float(high)

    def on(self, basis: IntervalModel) -> "Estimate":
        limits = (0, np.inf if basis.kind == "loss" else 1)
        return replace(self, basis=basis, groups=basis.limiting_groups, limits=limits)

    def named(self, name: str) -> dict[str, float]:
        low, high = self.interval
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the paired difference of two models' estimates on the same rows."""
        draws, groups = self.draws - other.draws, min(self.groups, other.groups)
        # Two perfect scores may be those of different models. Other equal ones are a tie.
        is_tie = not np.nan_to_num(draws).round(12).any() and self.variance > 0
        has_a_unit = self.limits == (0, np.inf) and not self.basis  # An error, in years or in mm.
        unit = max(self.value, other.value) if has_a_unit else 1
        unseen = 0 if is_tie else (unit * UNSEEN_DIFFERENCE / max(groups, 1)) ** 2
        limits = (self.limits[0] - other.limits[1], self.limits[1] - other.limits[0])
        widening = _FOLD_WIDENING_OF_A_DIFFERENCE if max(self.widening, other.widening) > 1 else 1
        value = self.value - other.value
        if self.linear is not None and other.linear is not None:
            draws = value + _pairs_counted_once(draws - value, self.linear - other.linear)
        return Estimate(value, draws, None, groups, unseen, limits, widening=widening)


Compared = TypeVar("Compared", bound=Any)


def gain_of(ours: Compared, theirs: Compared, metric: Criterion) -> Compared:
    """Return by how much ours is better: for an error, by how much it is lower."""
    return ours - theirs if metric.higher_is_better else theirs - ours


def _pairs_counted_once(changes: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Scale the resamples of a difference of AUCs to its unbiased variance.

    The luck of single pairs is twice in the linear part's variance, and once more in the rest. With
    few patients in a fold, it is most of what sets two similar models apart.
    """
    defined = ~np.isnan(changes)
    if defined.sum() < 2 or not (variance := changes[defined].var()) > 0:
        return changes
    unbiased = linear[defined].var() - (changes - linear)[defined].var()
    return changes * np.sqrt(np.clip(unbiased / variance, 1 / 3, 1))


def mean_over_sites(sites: Sequence[Estimate]) -> Estimate:
    """Average a figure, or a paired difference, over sites that share no patients.

    It leaves out the sites where that is undefined, and those that `counted` finds too small.
    """
    groups = np.array([0 if np.isnan(one.value) else one.groups for one in sites])
    parts = [one for one, counts in zip(sites, counted(groups), strict=True) if counts]
    if len(parts) < 2:
        return (parts or sites)[0]
    value, widening = np.mean([one.value for one in parts]), max(one.widening for one in parts)
    # Every site's resamples come from one seed. Out of step, they are independent.
    noise = [np.roll(np.nan_to_num(one.draws - one.value), n) for n, one in enumerate(parts)]
    variances = np.array([(one.standard_error / len(parts)) ** 2 for one in parts])
    limiting = satterthwaite(variances, np.array([one.groups for one in parts]))
    draws, limits = value + np.mean(noise, axis=0), parts[0].limits
    mean = Estimate(float(value), draws, None, limiting, limits=limits, widening=widening)
    mean = replace(mean, unseen=variances.sum() - mean.standard_error**2)
    if not (parts[0].basis or parts[0].bounds):
        return mean
    # A score interval is off centre by an amount that falls as 1/n, while its width falls as 1/√n.
    ends = np.array([np.subtract(one.interval, one.value) for one in parts]) / len(parts)
    reach = np.linalg.norm(np.ptp(ends, axis=1)) / 2
    low, high = np.clip(value + ends.mean() + np.array([-reach, reach]), *limits)
    return replace(mean, bounds=(float(low), float(high)))


def on_bases(
    estimates: Mapping[str, Estimate], known: Mapping[str, IntervalModel]
) -> dict[str, Estimate]:
    return {name: one.on(known[name]) if name in known else one for name, one in estimates.items()}


def within_limits(estimates: Mapping[str, Estimate], groups: float) -> dict[str, Estimate]:
    """Give the built-in metrics that have no score interval their range, and this many groups."""
    limited = dict(estimates)
    for name in (name for name in estimates.keys() & METRIC_NAMES if not estimates[name].basis):
        limited[name] = replace(
            estimates[name], limits=Criterion.built_in(name).limits, groups=groups
        )
    return limited


def of_classes(
    estimates: Mapping[str, Estimate],
    confusion: np.ndarray,
    groups_of_class: np.ndarray,
    groups: int,
    positive: int | None,
    custom: Sequence[Metric] = (),
) -> dict[str, Estimate]:
    """Give each metric of a problem of classes its kind of interval."""
    known = bases(confusion, groups_of_class, groups, positive) | share_bases(custom, groups)
    # Agreement beyond chance rests on the groups that are not of the commonest class.
    uncommon = max(float(groups_of_class.sum() - groups_of_class.max()), 1)
    finished = within_limits(on_bases(estimates, known), min(uncommon, groups))
    for name in finished.keys() & {"kappa", "mae"}:  # With every case right, no resample differs.
        finished[name] = replace(finished[name], unseen=1 / uncommon**2)
    return finished


def class_groups(labels: np.ndarray, group: pd.Series, classes: int) -> np.ndarray:
    pairs = np.unique(pd.factorize(group)[0] * classes + labels)
    return np.bincount(pairs % classes, minlength=classes)


def named(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    return {
        key: v for name, estimate in estimates.items() for key, v in estimate.named(name).items()
    }


def _group_weights(group: pd.Series, resamples: int) -> Iterator[np.ndarray]:
    """Yield how often each row counts in each resample, some resamples at a time."""
    group_of_row, groups = pd.factorize(group, sort=True)
    if isinstance(group.dtype, pd.CategoricalDtype):  # Groups that these rows lack are drawn too.
        group_of_row, groups = group.cat.codes.to_numpy(), group.cat.categories
    rng = generator("bootstrap")
    for start in range(0, resamples, _RESAMPLES_AT_ONCE):
        size = min(_RESAMPLES_AT_ONCE, resamples - start)
        counts = rng.multinomial(len(groups), np.full(len(groups), 1 / len(groups)), size)
        yield counts[:, group_of_row]


def widening_of(rows: pd.DataFrame) -> float:
    return FOLD_WIDENING if FOLD in rows and rows[FOLD].nunique() > 1 else 1


def bootstrap(
    metrics: Callable[[np.ndarray], dict[str, np.ndarray]],
    group: pd.Series,
    resamples: int,
    widening: float = 1,
) -> dict[str, Estimate]:
    """Estimate metrics over resamples of whole groups.

    `metrics` takes rows of weights. Resamples depend on the groups alone, so they pair up.
    """
    parts = [metrics(weights) for weights in _group_weights(group, resamples)]
    groups = group.nunique()
    return {
        name: Estimate(float(values[0]), draws, groups=groups, widening=widening)
        for name, values in metrics(np.ones((1, len(group)))).items()
        for draws in [np.concatenate([part[name] for part in parts])]
    }


def rare_classes(rows: pd.DataFrame, target: Target) -> list[str]:
    """Return those that these rows have, but in too few groups to judge."""
    groups = target.groups_by_class(rows)
    return groups.index[groups < FEWEST_GROUPS].tolist()


def without_rare_classes(rows: pd.DataFrame, target: Target, metric: str) -> pd.DataFrame:
    """Keep what a site is judged on: for a mean over classes, those that it has enough of."""
    if not target.averages_classes(metric):
        return rows
    groups = target.groups_by_class(rows)
    is_counted = counted(groups.to_numpy())
    return rows if is_counted.all() else target.judged_on(rows, groups.index[is_counted])


def estimate(
    predictions: pd.DataFrame,
    target: Classes,
    resamples: int,
    custom: Sequence[Metric] = (),
    specificity: float = DEFAULT_SPECIFICITY,
) -> dict[str, Estimate]:
    """Return each metric of these rows, and the user's `custom` ones."""
    labels, probabilities, predicted, index = cases = target.cases(predictions)
    group, folds, classes = predictions["group"], strata_of(predictions, FOLD), target.classes
    from_terms = _from_terms(cases, custom)

    def metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
        nudged = weighted_auc(labels, probabilities, 1 + _NUDGE * (weights - 1), folds)
        usual = weighted_metrics(cases, weights, folds, specificity, target.is_ordered)
        return usual | from_terms(weights) | {"nudged": nudged}

    estimates = bootstrap(metrics, group, resamples, widening_of(predictions))
    nudged = estimates.pop("nudged")
    estimates["auc"] = replace(estimates["auc"], linear=(nudged.draws - nudged.value) / _NUDGE)
    confusion = confusion_of(labels, predicted, len(classes))
    sizes = (class_groups(labels, group, len(classes)), group.nunique())
    return of_classes(estimates, confusion, *sizes, index, custom)


def estimate_terms(
    rows: pd.DataFrame, target: Target, resamples: int, metrics: Sequence[Metric]
) -> dict[str, Estimate]:
    """Return only the metrics that are sums of terms."""
    weighted, groups = _from_terms(target.cases(rows), metrics), rows["group"].nunique()
    estimates = bootstrap(weighted, rows["group"], resamples, widening_of(rows))
    return within_limits(on_bases(estimates, share_bases(metrics, groups)), groups)


def _from_terms(
    cases: Cases, metrics: Sequence[Metric]
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    terms = terms_of(metrics, cases)
    return lambda weights: values_of(metrics, {key: weights @ a for key, a in terms.items()})


def exact_values(
    cases: Cases, target: Target, settings: Evaluate, folds: pd.Series | None = None
) -> dict[str, float]:
    """Return each metric without an interval. With `folds`, only cases of one are ranked."""
    metrics, by_problem = target.term_metrics(settings), []
    for has, problem in target.problems(cases):
        ones = np.ones((1, len(problem.labels)))
        values = _from_terms(problem, metrics)(ones)
        if problem.probabilities.size:
            strata = None if folds is None else strata_of(folds[has].to_frame(FOLD), FOLD)
            ranking = (strata, settings.at_specificity, target.is_ordered)
            values = weighted_metrics(problem, ones, *ranking) | values
        by_problem.append(values)
    return mean_over_problems(by_problem, target)


def mean_over_problems(
    parts: Sequence[Mapping[str, np.ndarray]], target: Target
) -> dict[str, float]:
    """Average a target's metrics over the findings that some cases have and others lack."""
    if len(parts) > 1:
        parts = [part for part in parts if not np.isnan(part.get("auc", np.nan))]
    means = (
        {name: float(np.ravel(a)[0]) for name, a in mean_by_name(parts).items()} if parts else {}
    )
    is_kept = (name for name in means if name in target.metric_keys or name not in METRIC_NAMES)
    return {name: means.get(name, np.nan) for name in (*is_kept, *target.metric_keys)}


def strata_of(rows: pd.DataFrame, *columns: str) -> list[np.ndarray] | None:
    """Return the rows that agree in those of these columns that there are."""
    present = [column for column in columns if column in rows]
    return list(rows.groupby(present).indices.values()) if present else None


def mean_of(values: pd.Series, group: pd.Series, resamples: int, is_share: bool = True) -> Estimate:
    """Values that are no share run from -1 to 1, as a cosine or a difference of shares does."""

    def mean(weights: np.ndarray) -> dict[str, np.ndarray]:
        return {"mean": weights @ values.to_numpy(float) / weights.sum(axis=1)}

    estimate = bootstrap(mean, group, resamples)["mean"]
    return (
        estimate.on(IntervalModel("share", estimate.groups))
        if is_share
        else replace(estimate, limits=(-1, 1))
    )
