"""Do the probabilities mean what they say? Their errors, and a decision curve."""

import numpy as np
import pandas as pd

from fedlens.metrics.bounds import IntervalModel, Z
from fedlens.metrics.intervals import Estimate, bootstrap, widening_of
from fedlens.storage.records import Frame, Record
from fedlens.targets.target import Target

BINS = 10


def confidence_and_outcome(
    labels: np.ndarray, probabilities: np.ndarray, positive: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a probability and whether it came true: the positive class's, or the top one's."""
    if probabilities.shape[1] == 2:
        column = 1 if positive is None else positive
        return probabilities[:, column], labels == column
    return probabilities.max(axis=1), probabilities.argmax(axis=1) == labels


def squared_errors(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    classes = probabilities.shape[1]
    return np.square(probabilities - np.eye(classes)[labels]).sum(axis=1) / (1 + (classes == 2))


def calibration_errors(rows: pd.DataFrame, target: Target, resamples: int) -> dict[str, Estimate]:
    """Return `ece` and `brier`, which is scikit-learn's: halved for two classes."""
    labels, probabilities, _, positive = target.cases(rows)
    probability, true = confidence_and_outcome(labels, probabilities, positive)
    gaps = in_bins(probability) * (probability - true)[:, None]
    squares = squared_errors(labels, probabilities)

    def errors(weights: np.ndarray) -> dict[str, np.ndarray]:
        shares = weights / weights.sum(axis=1, keepdims=True)
        return {"brier": shares @ squares} | dict(
            zip(map(str, range(BINS)), (shares @ gaps).T, strict=True)
        )

    brier, *bins = bootstrap(errors, rows["group"], resamples, widening_of(rows)).values()
    by_bin = np.array([[estimate.value, *estimate.draws] for estimate in bins]).T
    return {
        "ece": ece_of(by_bin, brier.groups),
        "brier": brier.on(IntervalModel("share", brier.groups)),
    }


def ece_of(gaps: np.ndarray, groups: float) -> Estimate:
    """Estimate the ECE from each bin's part of the gap: as it was found, then in each resample.

    Noise in the bins only adds to the ECE, on average. So the lower end takes off all that it may
    have added, which the resamples' own ECE would count twice.
    """
    (value, *draws), noise = np.abs(gaps).sum(axis=1), gaps[1:] - gaps[0]
    low = value - np.quantile(np.abs(noise).sum(axis=1), 0.975)
    reach = Z * (noise @ np.sign(gaps[0])).std()
    high = value + max(reach, Z**2 / (groups + Z**2))  # As Wilson's bound, when no error is seen.
    bounds = (max(float(low), 0.0), min(float(high), 1.0))
    return Estimate(float(value), np.array(draws), groups=groups, limits=(0, 1), bounds=bounds)


def reliability(rows: pd.DataFrame, target: Target) -> pd.DataFrame:
    """Give each bin with images its `count`, mean probability `said`, and share `true`."""
    labels, probabilities, _, positive = target.cases(rows)
    probability, true = confidence_and_outcome(labels, probabilities, positive)
    bins = pd.DataFrame({"said": probability, "true": true}).groupby(
        in_bins(probability).argmax(axis=1)
    )
    return bins.mean().assign(count=bins.size())


def net_benefit(bins: pd.DataFrame) -> pd.DataFrame:
    """Vickers and Elkin's decision curve at each edge of the `reliability` bins of two classes."""
    thresholds = np.arange(1, BINS) / BINS
    counts = (bins["count"] / bins["count"].sum()).reindex(range(BINS), fill_value=0).to_numpy()
    hits = counts * bins["true"].reindex(range(BINS), fill_value=0).to_numpy(float)
    (everyone, *detected), (well, *alarms) = (
        by_bin[::-1].cumsum()[::-1] for by_bin in (hits, counts - hits)
    )
    odds = thresholds / (1 - thresholds)
    columns = {"model": detected - odds * alarms, "everyone": everyone - odds * well}
    return pd.DataFrame(columns, index=thresholds)


def in_bins(probability: np.ndarray) -> np.ndarray:
    return np.eye(BINS)[np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], probability)]


class CalibrationSummary(Record):
    split: str
    metrics: Frame
    """One row for each stage."""
    reliability: dict[str, Frame]
    sites: Frame
    """Each one's `temperature`, `warmed_up`, `threshold`, `ece_before` and calibrated metrics."""
    thresholds: Frame
    """Each `target` sensitivity, with its `threshold` and metrics."""
    positives: int
    """The left-out images that those are chosen on."""
    shares: tuple[float, float] | None
    """The positive class's mean probability, and its true share."""
    warm_up_gain: Frame
    """In AUC; empty if no warm-up was tried."""
