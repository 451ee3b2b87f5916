"""A metric as terms that add over cases, and so over resamples and sites."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedlens.errors import ParamsError
from fedlens.plugins import find_class

METRIC_NAMES = {
    "auc_within_sites": "AUC within sites",
    "auc": "AUC",
    "average_precision": "average precision",
    "sensitivity_at_specificity": "sensitivity at the set specificity",
    "kappa": "kappa",
    "mae": "MAE",
    "rmse": "RMSE",
    "correlation": "correlation",
    "bias": "bias",
    "mae_of_guessing": "MAE of guessing the mean",
    "dice": "Dice",
    "dice_of_all": "Dice with empty masks",
    "iou": "IoU",
    "hd95_mm": "HD95 in mm",
    "hd95_px": "HD95 in pixels",
    "lesions_missed": "lesions missed",
    "false_outlines": "false outlines",
    "empty_outlined": "empty masks outlined",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "f1": "F1",
    "f1_macro": "macro F1",
    "f1_weighted": "weighted F1",
    "precision_macro": "macro precision",
    "recall_macro": "macro recall",
    "loss": "loss",
    "ece": "ECE",
    "brier": "Brier score",
}
DISTANCES, FAULTS = ("hd95_mm", "hd95_px"), ("lesions_missed", "false_outlines", "empty_outlined")
_ERRORS = ("mae", "rmse", "mae_of_guessing", "loss", *DISTANCES)
_NO_SHARES = dict.fromkeys(_ERRORS, (0.0, np.inf)) | {
    "kappa": (-1.0, 1.0),
    "correlation": (-1.0, 1.0),
    "bias": (-np.inf, np.inf),
}
_BY_CHANCE = {"auc": 0.5, "kappa": 0.0, "correlation": 0.0}
NO_CRITERIA = ("bias", "mae_of_guessing")
"""More or less of these makes no model better."""


def metric_name(key: str) -> str:
    """Return a metric's name in a table, also for one of the user's own."""
    return METRIC_NAMES.get(key, key.replace("_", " "))


class Cases(NamedTuple):
    """Scored images or patients. Classes are numbered as in `cohort.classes`.

    For a number, `labels` and `predicted` are in its unit, and there are no probabilities. For
    masks, `labels` is 1 where a mask marks anything, and `predicted["dice"]` is each case's Dice.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    predicted: np.ndarray
    positive: int | None


class Metric:
    """A figure that is worked out from sums over the held-out cases.

    Name your subclass as `module:Class`: in `evaluate.metrics` to report it, or in
    `evaluate.metric` to judge by it. Its interval comes from the bootstrap that the other metrics
    use, in a simulation and at real sites. With several findings, it is averaged over them.

    Examples:
        >>> import fedlens
        >>> class ErrorRate(fedlens.Metric):
        ...     name, is_share, higher_is_better = "error_rate", True, False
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
    higher_is_better: ClassVar[bool] = True
    """Set it to False for an error or a cost."""

    def terms(self, cases: Cases) -> Mapping[str, Any]:
        """Return what each case adds to each sum: one number for each case, or 1 to count them."""
        raise NotImplementedError(f"Give {type(self).__name__} a method `terms`.")

    def value(self, total: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the metric from those sums. Each is an array, with an entry for each resample."""
        raise NotImplementedError(f"Give {type(self).__name__} a method `value`.")

    def values(self, total: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Return, by name, all that follows from those sums."""
        return {self.name: self.value(total)}


class Criterion(NamedTuple):
    """A metric that selects models, and that gains are in."""

    key: str
    higher_is_better: bool
    limits: tuple[float, float]

    @classmethod
    def built_in(cls, key: str) -> "Criterion":
        return cls(key, key not in (*_ERRORS, *FAULTS), _NO_SHARES.get(key, (0.0, 1.0)))

    @classmethod
    def of(cls, metric: Metric) -> "Criterion":
        limits = (0.0, 1.0) if metric.is_share else (-np.inf, np.inf)
        return cls(metric.name, metric.higher_is_better, limits)

    @property
    def title(self) -> str:
        return metric_name(self.key)

    @property
    def sign(self) -> int:
        """What a value is multiplied by, so that more is better."""
        return 1 if self.higher_is_better else -1

    @property
    def gain_in_words(self) -> str:
        order = "federated minus alone" if self.higher_is_better else "alone minus federated"
        return f"{self.title} {order}"

    @property
    def by_chance(self) -> float | None:
        """What a model gets that knows nothing, if that is the same for all data."""
        return _BY_CHANCE.get(self.key)

    def unit(self, value: float) -> float:
        """Return what a change is small or large against: 1 or, without a top, the value."""
        return 1.0 if np.isfinite(self.limits[1]) else abs(value)


def custom_metrics(names: Iterable[str]) -> tuple[Metric, ...]:
    """Make the metrics that `evaluate.metrics` names."""
    metrics, taken = [], {*METRIC_NAMES, "errors"}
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
    values: dict[str, np.ndarray] = {}
    for metric in metrics:
        start = f"metric/{metric.name}/"
        total = {key.removeprefix(start): a for key, a in sums.items() if key.startswith(start)}
        with np.errstate(divide="ignore", invalid="ignore"):
            values |= {name: np.asarray(a, float) for name, a in metric.values(total).items()}
    return {name: np.where(np.isfinite(value), value, np.nan) for name, value in values.items()}
