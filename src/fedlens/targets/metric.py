"""A metric as terms that add over cases, and so over resamples and sites."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedlens.errors import ParamsError
from fedlens.plugins import find_class
from fedlens.targets.classification import METRIC_NAMES


class Cases(NamedTuple):
    """Scored images or patients. Classes are numbered as in `cohort.classes`."""

    labels: np.ndarray
    probabilities: np.ndarray
    predicted: np.ndarray
    positive: int | None


class Metric:
    """A figure that is worked out from sums over the held-out cases.

    Name your subclass in `evaluate.metrics`, as `module:Class`. Its interval comes from the
    bootstrap that the other metrics use, in a simulation and at real sites.

    Examples:
        >>> import fedlens
        >>> class ErrorRate(fedlens.Metric):
        ...     name, is_share = "error_rate", True
        ...     def terms(self, cases):
        ...         return {"wrong": cases.predicted != cases.labels, "all": 1}
        ...     def value(self, total):
        ...         return total["wrong"] / total["all"]
        >>> ErrorRate().value({"wrong": 3, "all": 12})
        0.25
    """

    name: ClassVar[str]
    """In tables and in `run.metrics`: small letters, digits and underscores."""
    is_share: ClassVar[bool] = False
    """Whether it is a share of the cases, which gets a score interval in place of Student's."""

    def terms(self, cases: Cases) -> Mapping[str, Any]:
        """Return what each case adds to each sum: one number for each case, or 1 to count them."""
        raise NotImplementedError(f"Give {type(self).__name__} a method `terms`.")

    def value(self, total: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the metric from those sums. Each is an array, with an entry for each resample."""
        raise NotImplementedError(f"Give {type(self).__name__} a method `value`.")


def custom_metrics(names: Iterable[str]) -> tuple[Metric, ...]:
    """Make the metrics that `evaluate.metrics` names."""
    metrics, taken = [], set(METRIC_NAMES)
    for name in names:
        metric = find_class(name, Metric)()
        word = getattr(metric, "name", "")
        if word in taken or not re.fullmatch(r"[a-z][a-z0-9_]*(?<!_low)(?<!_high)", word):
            raise ParamsError(
                f"The name of the metric {name} is '{word}'. Give it one of small letters, digits "
                "and underscores that no other metric has."
            )
        metrics.append(metric)
        taken.add(word)
    return tuple(metrics)


def terms_of(metrics: Iterable[Metric], cases: Cases) -> dict[str, np.ndarray]:
    """Return each case's terms, under `metric/<name>/<term>`."""
    by_name = {}
    for metric in metrics:
        for key, terms in metric.terms(cases).items():
            counts_cases = isinstance(terms, int) and terms == 1
            if not counts_cases and np.shape(terms) != cases.labels.shape:
                raise ParamsError(
                    f"The term '{key}' of the metric {metric.name} needs one number for each case, "
                    "not yet added up. Give 1 to count the cases."
                )
            by_name[f"metric/{metric.name}/{key}"] = np.full(cases.labels.shape, terms, float)
    return by_name


def values_of(metrics: Iterable[Metric], sums: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each metric from the sums of `terms_of`. It is NaN where it is undefined."""
    values = {}
    for metric in metrics:
        start = f"metric/{metric.name}/"
        total = {key.removeprefix(start): a for key, a in sums.items() if key.startswith(start)}
        with np.errstate(divide="ignore", invalid="ignore"):
            value = np.asarray(metric.value(total), float)
        values[metric.name] = np.where(np.isfinite(value), value, np.nan)
    return values
