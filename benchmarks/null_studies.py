"""Simulated studies whose cells do not differ, to check the intervals and the verdicts."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from fedlens.metrics.intervals import estimate
from fedlens.metrics.over_seeds import OverSeeds, verdict
from fedlens.targets.classes import Classes

SEPARATION = 1.2
# Of a score's unit variance: what all models see in a patient, what all see in an image, what one
# cell's models see in a patient, and what is one run's own.
PATIENT, IMAGE, CELL, RUN = np.sqrt([0.5, 0.2, 0.15, 0.15])


class Design(NamedTuple):
    cells: int
    seeds: int
    patients: int
    seed_spread: float
    """Deviation of the classes' separation from run to run."""


class Rates(NamedTuple):
    false_claim: float
    """Share of studies that call any cell better or worse."""
    mean_covered: float
    differences_covered: float
    """Share of differences whose interval, without the correction, holds 0."""


def simulate_studies(design: Design, studies: int, resamples: int = 200) -> Rates:
    rng = np.random.default_rng(0)
    true_auc = stats.norm.cdf(SEPARATION / np.sqrt(2 + design.seed_spread**2))
    claims, means, differences = [], [], []
    for _ in range(studies):
        cells = _study(design, rng, resamples)
        paired = [cell - cells[0] for cell in cells[1:]]
        verdicts = {verdict(*difference.interval(len(paired)), 0.02) for difference in paired}
        claims.append(bool(verdicts & {"better", "worse"}))
        means += [low <= true_auc <= high for low, high in map(OverSeeds.share_interval, cells)]
        differences += [low <= 0 <= high for low, high in map(OverSeeds.interval, paired)]
    return Rates(*(float(np.mean(outcomes)) for outcomes in (claims, means, differences)))


def _study(design: Design, rng: np.random.Generator, resamples: int) -> list[OverSeeds]:
    patient = np.repeat(np.arange(design.patients), rng.integers(1, 4, design.patients))
    is_ill = (rng.random(design.patients) < 0.4)[patient]
    rows = pd.DataFrame({"group": patient, "label": np.where(is_ill, "ill", "well")})

    def by_patient() -> np.ndarray:
        return rng.normal(size=design.patients)[patient]

    def run(seen: np.ndarray) -> pd.DataFrame:
        separation = rng.normal(SEPARATION, design.seed_spread)
        ill = special.expit(seen + RUN * rng.normal(size=len(rows)) + separation * is_ill)
        return rows.assign(p_well=1 - ill, p_ill=ill)

    shared = PATIENT * by_patient() + IMAGE * rng.normal(size=len(rows))
    cells = []
    for seen in [shared + CELL * by_patient() for _ in range(design.cells)]:
        found = [
            estimate(run(seen), Classes(("well", "ill")), resamples) for _ in range(design.seeds)
        ]
        cells.append(OverSeeds([one["auc"] for one in found], design.patients))
    return cells
