"""How wide the test intervals will be, known before any training."""

import math

import pandas as pd

ASSUMED_AUC = 0.85
WIDEST_USEFUL = 0.05


def auc_half_width(auc: float, positives: int, negatives: int) -> float:
    """Half of a 95% interval, from Hanley and McNeil's (1982) standard error."""
    if min(positives, negatives) < 1:
        return math.nan
    variance = (
        auc * (1 - auc)
        + (positives - 1) * (auc / (2 - auc) - auc**2)
        + (negatives - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    ) / (positives * negatives)
    return 1.96 * math.sqrt(variance)


def expected_half_width(rows: pd.DataFrame) -> float:
    """For the rarest class against the rest, with each group as one observation."""
    groups = rows.groupby("label")["group"].nunique()
    if len(groups) < 2:
        return math.nan
    return auc_half_width(ASSUMED_AUC, int(groups.min()), int(groups.sum() - groups.min()))
