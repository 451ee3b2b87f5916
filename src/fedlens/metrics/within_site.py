"""How much of a pooled AUC comes from telling the sites apart."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedlens.metrics.bounds import auc_basis
from fedlens.metrics.intervals import (
    FOLD,
    Estimate,
    bootstrap,
    class_groups,
    strata_of,
    widening_of,
)
from fedlens.targets.classes import labels_and_probabilities
from fedlens.targets.classification import auc_from_counts, weighted_auc

WITHIN_SITES = "auc_within_sites"
HEADLINE_NOTE = (
    "The site alone predicts the label, so judge by the AUC within sites. It compares only cases "
    "of the same site."
)
_SURE_INFLATION, _ANY_INFLATION = 0.01, 0.05
_TELLING_AUC, _TELLING_P = 0.6, 0.01


def predicts_label(rows: pd.DataFrame, holder: str) -> bool:
    """Return whether the classes' shares at each `holder` rank the cases well, and not by luck."""
    groups = rows.drop_duplicates(["group", holder, "label"])
    counts = pd.crosstab(groups[holder].to_numpy(), groups["label"].to_numpy()).to_numpy()
    if min(counts.shape) < 2:
        return False
    sizes = counts.sum(axis=1)
    by_share = ((of_class, np.argsort(of_class / sizes)) for of_class in counts.T)
    auc = max(
        auc_from_counts((sizes - of_class)[order], of_class[order]) for of_class, order in by_share
    )
    if not auc > _TELLING_AUC:
        return False
    from scipy.stats import chi2_contingency  # It is slow to import.

    return bool(chi2_contingency(counts, False).pvalue < _TELLING_P)


def holders(rows: pd.DataFrame, *own_models: pd.DataFrame) -> pd.Series:
    """Number the rows that share a site, and in each run with a model for each client, a client.

    Only such rows may be ranked together, or a model gains by knowing where a class is common.
    """
    keys = [rows["site"], *(dealt["client"] for dealt in own_models)]
    return rows.groupby(keys, sort=False, dropna=False).ngroup()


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
    """Return the AUC over those pairs of a positive and a negative that share a site."""
    scored, strata = (
        labels_and_probabilities(rows, classes),
        strata_of(rows.assign(site=site), "site", FOLD),
    )
    resampling = (rows["group"], resamples, widening_of(rows))
    estimates = bootstrap(
        lambda weights: {"auc": weighted_auc(*scored, weights, strata)}, *resampling
    )
    return estimates["auc"].on(auc_basis(class_groups(scored[0], rows["group"], len(classes))))
