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

WITHIN_SITES = "auc_within_sites"
HEADLINE_NOTE = (
    "The site alone predicts the label, so judge by the AUC within sites. It compares only cases "
    "of the same site."
)
_SURE_INFLATION, _ANY_INFLATION = 0.01, 0.05
_TELLING_AUC, _TELLING_P = 0.6, 0.01


def predicts_label(rows: pd.DataFrame, holder: str) -> bool:
    """Whether the classes' shares at each `holder` rank the cases well, and not by luck."""
    from scipy.stats import chi2_contingency  # It is slow to import.

    groups = rows.drop_duplicates(["group", holder, "label"])
    counts = pd.crosstab(groups[holder].to_numpy(), groups["label"].to_numpy()).to_numpy()
    if min(counts.shape) < 2:
        return False
    sizes = counts.sum(axis=1)
    by_share = ((own, np.argsort(own / sizes)) for own in counts.T)
    auc = max(auc_from_counts((sizes - own)[order], own[order]) for own, order in by_share)
    return bool(auc > _TELLING_AUC and chi2_contingency(counts, False).pvalue < _TELLING_P)


def is_inflated(pooled: Estimate, within: Estimate) -> bool:
    if np.isnan(pooled.value) or np.isnan(within.value):
        return not np.isnan(pooled.value)
    excess = pooled - within
    return excess.value > (_SURE_INFLATION if excess.interval[0] > 0 else _ANY_INFLATION)


def inflation_warnings(pooled: Estimate, within: Estimate, holder: str) -> Iterator[str]:
    if not is_inflated(pooled, within):
        return
    if np.isnan(within.value):
        yield (
            f"No {holder} has two classes, so the pooled AUC of {pooled.value:.2f} may "
            f"only show that the model tells the {holder}s apart."
        )
    else:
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
