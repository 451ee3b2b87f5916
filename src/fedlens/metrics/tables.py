"""Metrics as rows of one long table, where an undefined one has its reason."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fedlens.metrics.intervals import DECISION, Estimate, named, predicted_classes

COLUMNS = ["scope", "name", "count", "groups", "metric", "value", "low", "high", "reason"]


def score_rows(
    scope: str, name: str, rows: pd.DataFrame, found: Mapping[str, Estimate], positive: str | None
) -> list[list[object]]:
    size = (len(rows), rows["group"].nunique())
    return figure_rows(scope, name, size, named(found), (rows["label"] == positive).any())


def figure_rows(
    scope: str, name: str, size: tuple[int, int], figures: Mapping[str, float], has_positive: bool
) -> list[list[object]]:
    """`size` is the count and the groups. Each metric in `figures` has a `_low` and a `_high`."""
    return [
        [
            *(scope, name, *size, metric, value),
            *(figures[f"{metric}_low"], figures[f"{metric}_high"]),
            _reason(metric, has_positive) if np.isnan(value) else None,
        ]
        for metric, value in figures.items()
        if f"{metric}_low" in figures
    ]


def against_the_rest(rows: pd.DataFrame, classes: Sequence[str], name: str) -> pd.DataFrame:
    """As a problem with the classes `rest` and `this`, and the same decisions."""
    predicted = predicted_classes(rows, classes) == classes.index(name)
    return pd.DataFrame(
        {
            "group": rows["group"],
            "label": np.where(rows["label"] == name, "this", "rest"),
            DECISION: np.where(predicted, "this", "rest"),
            "p_this": rows[f"p_{name}"],
            "p_rest": rows[[f"p_{other}" for other in classes if other != name]].sum(axis=1),
        }
    )


def at_prevalence(found: Mapping[str, Estimate], prevalence: float) -> dict[str, Estimate]:
    """PPV and NPV by Bayes' rule."""
    sensitivity, specificity = (
        np.append(found[m].value, found[m].draws) for m in ("sensitivity", "specificity")
    )
    right = {"ppv": sensitivity * prevalence, "npv": specificity * (1 - prevalence)}
    wrong = {"ppv": (1 - specificity) * (1 - prevalence), "npv": (1 - sensitivity) * prevalence}
    with np.errstate(invalid="ignore"):
        shares = {name: right[name] / (right[name] + wrong[name]) for name in right}
    return {name: Estimate(float(share[0]), share[1:]) for name, share in shares.items()}


def _reason(metric: str, has_positive: bool) -> str:
    if metric == "auc":
        return "only one class is present"
    if metric in ("sensitivity", "f1") and not has_positive:
        return "no case is positive"
    if metric == "specificity":
        return "no case is negative"
    return f"no case is predicted {'positive' if metric == 'ppv' else 'negative'}"
