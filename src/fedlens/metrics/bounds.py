"""Score intervals, which stay in a metric's range and do not collapse when every case is right.

Each kind of metric has a variance for one case in each group. The bootstrap's corrects that
for what a group's further images add, as far as there are enough errors to measure it by.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import optimize, special

from fedlens.targets.classification import ranked_classes
from fedlens.targets.metric import Metric

Z = float(special.ndtri(0.975))
FEWEST_GROUPS = 5
"""With fewer in a class, a figure gets a warning and no verdict."""
# The bootstrap's variance counts half when it rests on this many wrong groups.
_HALF_TRUST = 4
# A loss's variance as a multiple of its mean, until it can be measured.
_LOSS_DISPERSION = 2.0

Interval = tuple[float, float]


class IntervalModel(NamedTuple):
    kind: Literal["share", "auc", "loss"]
    groups: float
    """Those behind the figure; for an AUC, those of the rarer side."""
    others: float = 0
    """For an AUC, those of the other side."""
    class_groups: tuple[float, ...] = ()
    """For a mean over classes, those of each class."""

    @property
    def limiting_groups(self) -> float:
        """The groups that the variance is measured on. A class that is too rare sets them alone."""
        sizes = np.array([size for size in self.class_groups if size > 0] or [self.groups])
        return sizes.min() if sizes.min() < FEWEST_GROUPS else satterthwaite(1 / sizes, sizes)

    @property
    def unmeasured(self) -> float:
        """The share of the variance that a bootstrap misses: 1/n of that of each n groups."""
        sizes = np.array([size for size in self.class_groups if size > 0] or [self.groups])
        return float(np.average(1 / sizes, weights=1 / sizes))

    def variance(self, value: float) -> float:
        if self.kind != "auc":
            return value * (1 - value if self.kind == "share" else _LOSS_DISPERSION) / self.groups
        # Hanley and McNeil's, in the symmetric form of Newcombe 2006.
        spread = (1 - value) / (2 - value) + value / (1 + value)
        pairs = 1 + ((self.groups + self.others) / 2 - 1) * spread
        return value * (1 - value) * pairs / (self.groups * self.others)

    def interval(self, value: float, measured: float, z: float = Z) -> Interval:
        """Return the score interval of a value. `measured` is the bootstrap's variance."""
        if not self.groups > 0 or np.isnan(value):
            return np.nan, np.nan
        is_loss = self.kind == "loss"
        value = max(value, 0) if is_loss else min(max(value, 0), 1)
        errors = self.groups * (value / _LOSS_DISPERSION if is_loss else min(value, 1 - value))
        factor = 1.0
        if errors > 1e-9 and self.groups > 1 and measured >= 0:
            size = measured / self.variance(value)
            if self.class_groups:  # A class of one group shows no variance to scale up.
                size += self.unmeasured * max(size, 1)
            else:
                size /= 1 - self.unmeasured
            factor += errors / (errors + _HALF_TRUST) * (size - 1)

        def excess(true: float) -> float:
            return (true - value) ** 2 - z**2 * factor * self.variance(true)

        def end(limit: float) -> float:
            start = value + 1e-9 * (limit - value)
            return optimize.brentq(excess, start, limit) if excess(start) < 0 else value

        low, high = end(0), end(2 * value + 2 * z**2 * factor * self.variance(1) if is_loss else 1)
        if self.kind == "share" and 0 < value < 1:
            # Wilson's bounds leave too little room beside one or two errors. Jeffreys' do not.
            shape = np.array([value, 1 - value]) * self.groups / factor + 0.5
            ends = special.betaincinv(*shape, special.ndtr([-z, z]))
            low, high = min(low, ends[0]), max(high, ends[1])
        return float(low), float(high)


def bases(
    confusion: np.ndarray, class_groups: np.ndarray, groups: int, positive: int | None
) -> dict[str, IntervalModel]:
    """Return the interval model of each metric of these cases."""
    counts = confusion * (class_groups / np.maximum(confusion.sum(axis=1), 1))[:, None]
    true, said = counts.sum(axis=1), counts.sum(axis=0)
    shares = dict.fromkeys(("accuracy", "f1_weighted", "brier"), float(groups))
    if positive is not None:
        shares |= {
            "sensitivity": true[positive],
            "specificity": min(true.sum() - true[positive], groups),
            "ppv": min(said[positive], groups),
            "npv": min(said.sum() - said[positive], groups),
            "f1": min((true[positive] + said[positive]) / 2, groups),
        }
    models = {name: IntervalModel("share", count) for name, count in shares.items()}
    means = {"recall_macro": true, "precision_macro": said, "f1_macro": (true + said) / 2}
    for name, sizes in means.items():
        count = min(_effective_groups(sizes[true > 0].clip(1)), groups)
        models[name] = IntervalModel("share", count, class_groups=tuple(class_groups))
    models["balanced_accuracy"] = ranked = models["recall_macro"]
    if len(true) == 2:
        ranked = IntervalModel("share", true[ranked_classes(2, positive)[0]])
    models |= dict.fromkeys(("average_precision", "sensitivity_at_specificity"), ranked)
    return models | {"auc": auc_basis(class_groups), "loss": IntervalModel("loss", groups)}


def auc_basis(class_groups: np.ndarray) -> IntervalModel:
    present = class_groups[class_groups > 0]
    if len(present) <= 2:
        return IntervalModel("auc", present.min(), present.sum() - present.min())
    return IntervalModel("auc", _effective_groups(present), present.sum(), tuple(class_groups))


def mean_basis(parts: Sequence[IntervalModel]) -> IntervalModel:
    """Return the model of a mean over findings, from each one's."""
    if len(parts) == 1:
        return parts[0]
    sizes, others = np.array([(one.groups, one.others) for one in parts]).clip(1).T
    effective = (_effective_groups(sizes), _effective_groups(others))
    return IntervalModel(parts[0].kind, *effective, class_groups=tuple(sizes))


def _effective_groups(sizes: np.ndarray) -> float:
    """Return the groups that give one share the variance of a mean of shares of these sizes."""
    return float(len(sizes) ** 2 / (1 / sizes).sum())


def satterthwaite(variances: np.ndarray, groups: np.ndarray) -> float:
    """Return one more than the degrees of freedom of a sum of independent variances."""
    spread = (variances**2 / np.maximum(groups - 1, 1)).sum()
    return float(1 + variances.sum() ** 2 / spread if spread > 0 else groups.sum())


def counted(groups: np.ndarray) -> np.ndarray:
    """Mark the sites or classes that a comparison averages: those with enough groups, if two."""
    enough = groups >= FEWEST_GROUPS
    return enough if enough.sum() >= 2 else groups > 0


def share_bases(metrics: Iterable[Metric], groups: float) -> dict[str, IntervalModel]:
    return {metric.name: IntervalModel("share", groups) for metric in metrics if metric.is_share}
