"""What the sites' minimum count costs the pooled AUC."""

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from fedlens.metrics.from_sums import PooledSums
from fedlens.metrics.site_sums import SIZE, Arrays, Scored
from fedlens.metrics.validation_counts import own_scores
from fedlens.params.evaluate import Evaluate
from fedlens.params.privacy import MIN_COUNT
from fedlens.targets.classes import Classes


def pooled_auc_error(patients: int, seed: int) -> float:
    """Two sites whose scores are shifted against each other, with two images for each patient."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(patients), 2)
    labels, sites = groups % 2, []
    for shift in (0, 1):
        logits = 1.5 * np.eye(2)[labels] + rng.normal(size=(patients, 2))[groups]
        scores = softmax(2 * (logits + rng.normal((shift, 0), 0.5, logits.shape)), axis=1)
        sites.append((labels, scores, groups))
    pooled = pooled_sums(sites, MIN_COUNT)
    exact = roc_auc_score(np.tile(labels, 2), np.concatenate([one[1][:, 1] for one in sites]))
    return abs(pooled.estimates["auc"].value - exact)


def sums_of(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray, least: int, is_coarse: bool = False
) -> Arrays:
    order, predicted = own_scores(labels, scores), scores.argmax(axis=1)
    sums = Scored(labels, scores, predicted, groups, 1, least, order, is_coarse).sums()
    return sums | {SIZE: np.array([len(labels), groups.max() + 1])}


def pooled_sums(
    sites: list[tuple[np.ndarray, np.ndarray, np.ndarray]], least: int, is_coarse: bool = False
) -> PooledSums:
    """Take each site's labels, probabilities and groups."""
    total = _total([sums_of(*site, least, is_coarse) for site in sites])
    classes = Classes(tuple("abc"[: len(total["confusion"])]), "b")
    return PooledSums(total, classes, len(sites), Evaluate())


def _total(parts: list[Arrays]) -> Arrays:
    return {key: np.sum([part[key] for part in parts], axis=0, dtype=float) for key in parts[0]}
