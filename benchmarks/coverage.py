"""How often each kind of 95% interval holds the true value, in simulated test sets."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from fedlens.metrics.calibration import calibration_errors
from fedlens.metrics.intervals import Estimate, estimate, mean_of
from fedlens.metrics.tables import at_prevalence

CLASSES, PREVALENCE = ("well", "ill"), 0.05
# Of a score's unit variance: what all models see in a patient, in an image, and each one's own.
PATIENT, IMAGE, OWN = np.sqrt([0.5, 0.3, 0.2])
_POPULATION = 100_000


class Design(NamedTuple):
    positives: int
    """Patients. Three times as many are well."""
    most_images: int
    auc: float
    overconfidence: float = 1.0


def coverage(design: Design, draws: int, resamples: int = 200) -> pd.Series:
    """By kind of interval, among the draws in which it is defined."""
    rng = np.random.default_rng(0)
    everyone = drawn_rows(design._replace(positives=_POPULATION // 4), rng)
    truth = {name: found.value for name, found in _estimates(*everyone, 2).items()}
    covered = [
        {
            name: found.interval[0] <= truth[name] <= found.interval[1]
            for name, found in _estimates(*drawn_rows(design, rng), resamples).items()
            if not np.isnan(found.value)
        }
        for _ in range(draws)
    ]
    return pd.DataFrame(covered).astype(float).mean()


def drawn_rows(design: Design, rng: np.random.Generator) -> list[pd.DataFrame]:
    """For three models: a good one, one that is nearly as good, and a poor one."""
    patients = 4 * design.positives
    group = np.repeat(np.arange(patients), rng.integers(1, design.most_images + 1, patients))
    is_ill, separation = group < design.positives, 2**0.5 * stats.norm.ppf(design.auc)
    shared = PATIENT * rng.normal(size=patients)[group] + IMAGE * rng.normal(size=len(group))
    tables = []
    for own in (separation, 0.9 * separation, 0.5 * separation):
        scores = shared + OWN * rng.normal(size=len(group)) + own * is_ill
        ill = special.expit(design.overconfidence * (own * (scores - own / 2) - np.log(3)))
        label = np.where(is_ill, "ill", "well")
        tables.append(
            pd.DataFrame({"group": group, "label": label, "p_well": 1 - ill, "p_ill": ill})
        )
    return tables


def _estimates(
    rows: pd.DataFrame, near: pd.DataFrame, far: pd.DataFrame, resamples: int
) -> dict[str, Estimate]:
    found = estimate(rows, CLASSES, "ill", resamples)
    ill = rows[rows["label"] == "ill"]
    return {
        **found,
        **calibration_errors(rows, CLASSES, "ill", resamples),
        **{f"{name} at 5%": own for name, own in at_prevalence(found, PREVALENCE).items()},
        "small gain": found["auc"] - estimate(near, CLASSES, "ill", resamples)["auc"],
        "large gain": found["auc"] - estimate(far, CLASSES, "ill", resamples)["auc"],
        "mean share": mean_of(ill["p_ill"], ill["group"], resamples),
    }


def gain_found(
    positives: int, aucs: tuple[float, float], correlation: float, rng: np.random.Generator
) -> bool:
    """In one study with a patient for each image, and three times as many who are well."""
    is_ill = np.arange(4 * positives) < positives
    noise = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], len(is_ill))
    scores = special.expit(noise + np.outer(is_ill, 2**0.5 * stats.norm.ppf(aucs)))
    rows = pd.DataFrame({"group": range(len(is_ill)), "label": np.where(is_ill, "ill", "well")})
    alone, together = (
        estimate(rows.assign(p_well=1 - ill, p_ill=ill), CLASSES, None, 200)["auc"]
        for ill in scores.T
    )
    return (together - alone).interval[0] > 0
