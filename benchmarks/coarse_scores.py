"""What the sites' minimum count costs the pooled AUC."""

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from fedlens.metrics.from_sums import PooledSums, reference_for_sites
from fedlens.metrics.site_sums import Arrays, Scored
from fedlens.params.evaluate import Evaluate
from fedlens.targets.classes import Classes

MIN_COUNT = 5


def pooled_auc_error(patients: int, seed: int) -> float:
    """Two sites whose scores are shifted against each other, with two images for each patient."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(patients), 2)
    labels, sites = groups % 2, []
    for shift in (0, 1):
        logits = 1.5 * np.eye(2)[labels] + rng.normal(size=(patients, 2))[groups]
        scores = softmax(2 * (logits + rng.normal((shift, 0), 0.5, logits.shape)), axis=1)
        sites.append(Scored(labels, scores, scores.argmax(axis=1), groups, 1, MIN_COUNT))
    counts = _total([site.counts() for site in sites])
    reference = reference_for_sites(counts["histogram"], MIN_COUNT, unbinned=False)
    sums = _total([site.resampled(reference, 1, "") for site in sites])
    pooled = PooledSums(
        counts, sums, reference, False, Classes(("a", "b"), "b"), 2 * patients, 2, Evaluate()
    )
    exact = roc_auc_score(
        np.tile(labels, 2), np.concatenate([s.probabilities[:, 1] for s in sites])
    )
    return abs(pooled.estimates["auc"].value - exact)


def _total(parts: list[Arrays]) -> Arrays:
    return {key: np.sum([part[key] for part in parts], axis=0) for key in parts[0]}
