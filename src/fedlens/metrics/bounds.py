"""Score intervals, which stay in a metric's range and do not collapse when every case is right.

Each kind of metric has a variance for one case in each group. The bootstrap's corrects that
for what a group's further images add, as far as there are enough errors to measure it by.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy import optimize, special

Z = float(special.ndtri(0.975))
FEWEST_GROUPS = 5
"""With fewer in a class, a figure gets a warning and no verdict."""
# The bootstrap's variance counts half when it rests on this many wrong groups.
_HALF_TRUST = 4
# A loss's variance as a multiple of its mean, until it can be measured.
_LOSS_DISPERSION = 2.0

Interval = tuple[float, float]


class Basis(NamedTuple):
    kind: Literal["share", "auc", "loss"]
    groups: float
    """Those behind the figure; for an AUC, those of the rarest class."""
    others: float = 0
    """For an AUC, those of the other classes."""

    def variance(self, value: float) -> float:
        if self.kind != "auc":
            return value * (1 - value if self.kind == "share" else _LOSS_DISPERSION) / self.groups
        # Hanley and McNeil's, in the symmetric form of Newcombe 2006.
        spread = (1 - value) / (2 - value) + value / (1 + value)
        pairs = 1 + ((self.groups + self.others) / 2 - 1) * spread
        return value * (1 - value) * pairs / (self.groups * self.others)

    def interval(self, value: float, measured: float, z: float = Z) -> Interval:
        """`measured` is the bootstrap's variance."""
        if not self.groups > 0 or np.isnan(value):
            return np.nan, np.nan
        is_loss = self.kind == "loss"
        value = max(value, 0) if is_loss else min(max(value, 0), 1)
        errors = self.groups * (value / _LOSS_DISPERSION if is_loss else min(value, 1 - value))
        factor = 1.0
        if errors > 1e-9 and self.groups > 1 and measured >= 0:
            found = measured * self.groups / (self.groups - 1) / self.variance(value)
            factor += errors / (errors + _HALF_TRUST) * (found - 1)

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
) -> dict[str, Basis]:
    """For each metric of these cases."""
    counts = confusion * (class_groups / np.maximum(confusion.sum(axis=1), 1))[:, None]
    true, said = counts.sum(axis=1), counts.sum(axis=0)
    # The rarest class has most of a mean's error. For precision, it is the rarest prediction.
    by_class, by_prediction = (min(1.5 * own[true > 0].min(), groups) for own in (true, said))
    shares = dict.fromkeys(("accuracy", "f1_weighted", "brier"), float(groups))
    shares |= dict.fromkeys(("f1_macro", "recall_macro"), by_class)
    shares["precision_macro"] = max(min(by_class, by_prediction), 1)
    if positive is not None:
        shares |= {
            "sensitivity": true[positive],
            "specificity": min(true.sum() - true[positive], groups),
            "ppv": min(said[positive], groups),
            "npv": min(said.sum() - said[positive], groups),
            "f1": min((true[positive] + said[positive]) / 2, groups),
        }
    found = {name: Basis("share", count) for name, count in shares.items()}
    return found | {"auc": auc_basis(class_groups), "loss": Basis("loss", groups)}


def auc_basis(class_groups: np.ndarray) -> Basis:
    present = class_groups[class_groups > 0]
    return Basis("auc", present.min(), present.sum() - present.min())
