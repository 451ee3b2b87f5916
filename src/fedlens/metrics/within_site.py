"""How much of a pooled AUC comes from telling the sites apart."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedlens.metrics.classification import (
    auc_from_counts,
    counts_by_score,
    defined_mean,
    log_odds,
    ranked_classes,
    ratio,
)
from fedlens.metrics.intervals import Estimate, bootstrap, labels_and_probabilities

_SURE_INFLATION, _ANY_INFLATION = 0.01, 0.05


def inflation_warnings(pooled: Estimate, within: Estimate, holder: str) -> Iterator[str]:
    if np.isnan(pooled.value):
        return
    excess = pooled - within
    if np.isnan(within.value):
        yield (
            f"No {holder} has two classes, so the pooled AUC of {pooled.value:.2f} may "
            f"only show that the model tells the {holder}s apart."
        )
    elif excess.value > (_SURE_INFLATION if excess.interval[0] > 0 else _ANY_INFLATION):
        yield (
            f"The pooled AUC of {pooled.value:.2f} owes some of its height to differences "
            f"between {holder}s: within a {holder} it is {within.value:.2f}. Report both."
        )


def within_site_auc(
    rows: pd.DataFrame, site: pd.Series, classes: Sequence[str], resamples: int
) -> Estimate:
    """The AUC over those pairs of a positive and a negative that share a site."""
    labels, probabilities = labels_and_probabilities(rows, classes)
    members = [np.flatnonzero(site == name) for name in site.unique()]

    def one_class(column: int, weights: np.ndarray) -> np.ndarray:
        scores, (wins, pairs) = log_odds(probabilities, column), np.zeros((2, len(weights)))
        for own in members:
            others, hits = counts_by_score(labels[own] == column, scores[own], weights[:, own])
            count = others.sum(axis=1) * hits.sum(axis=1)
            wins, pairs = wins + np.nan_to_num(auc_from_counts(others, hits)) * count, pairs + count
        return ratio(wins, pairs)

    def auc(weights: np.ndarray) -> dict[str, np.ndarray]:
        aucs = [one_class(column, weights) for column in ranked_classes(len(classes))]
        return {"auc": defined_mean(np.array(aucs), axis=0)}

    return bootstrap(auc, rows["group"], resamples)["auc"]
