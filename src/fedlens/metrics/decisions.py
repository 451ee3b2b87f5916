"""From a model's logits to calibrated probabilities and a class, and where to put the threshold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy.special import softmax

from fedlens.metrics.intervals import DECISION, labels_and_probabilities, probability_columns
from fedlens.params.evaluate import Aim

THRESHOLD = "Threshold"
"""Each row of predictions has its model's rule, so that pooled rows can be decided.

Such columns begin with a capital, unlike all of a label sheet's.
"""


class DecisionRule(BaseModel, frozen=True):
    """A model's calibration and operating point. By default it takes the largest logit."""

    temperature: float = 1.0
    offsets: tuple[float, ...] = ()
    """Added to the logits, after they are divided by the temperature."""
    threshold: float | None = None
    """The positive class is predicted from this probability on."""
    priors: tuple[float, ...] = ()
    """Otherwise, the class is predicted whose probability is the largest multiple of this."""

    def logits(self, raw: np.ndarray) -> np.ndarray:
        return raw / self.temperature + np.array(self.offsets or 0)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(self.logits(logits), axis=1)

    def decide(self, probabilities: np.ndarray, positive: int | None) -> np.ndarray:
        threshold = math.nan if self.threshold is None else self.threshold
        return _decide(probabilities, positive, threshold, np.array(self.priors or 1))

    def applied_to(self, rows: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
        """Return the rows with calibrated probabilities, and this rule in columns for `decided`."""
        if self.temperature != 1 or self.offsets:
            calibrated = self.probabilities(log_probabilities(rows, classes))
            rows = rows.assign(**probability_columns(calibrated, classes))
        columns = dict(zip(_prior_columns(classes), self.priors, strict=False))
        return rows.assign(
            **columns, **{} if self.threshold is None else {THRESHOLD: self.threshold}
        )


def log_probabilities(rows: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """Return the logits, less a constant for each row."""
    return np.log(labels_and_probabilities(rows, classes)[1].clip(1e-300))


def decided(rows: pd.DataFrame, classes: Sequence[str], positive: str | None) -> pd.DataFrame:
    """Predict each row's class, by the rule that its columns hold."""
    rule = rows.reindex(columns=[THRESHOLD, *_prior_columns(classes)]).to_numpy(float)
    column = None if positive is None else classes.index(positive)
    probabilities = labels_and_probabilities(rows, classes)[1]
    found = _decide(probabilities, column, rule[:, 0], np.nan_to_num(rule[:, 1:], nan=1))
    return rows.assign(**{DECISION: np.array(classes)[found]})


def _prior_columns(classes: Sequence[str]) -> list[str]:
    return [f"Prior_{name}" for name in classes]


def _decide(
    probabilities: np.ndarray,
    positive: int | None,
    threshold: float | np.ndarray,
    priors: np.ndarray,
) -> np.ndarray:
    scores = probabilities / priors
    if positive is not None:
        by_threshold = np.where(probabilities[:, positive] >= threshold, np.inf, -1)
        scores[:, positive] = np.where(np.isnan(threshold), scores[:, positive], by_threshold)
    return scores.argmax(axis=1)


class ScoreCounts(NamedTuple):
    """How many images have each probability of the positive class, from the lowest up."""

    scores: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray
    groups: tuple[int, int]
    """Those with a negative image, and those with a positive one."""

    @classmethod
    def of(cls, is_positive: np.ndarray, scores: np.ndarray, group: np.ndarray) -> "ScoreCounts":
        distinct, places = np.unique(scores, return_inverse=True)
        groups = len(set(group[~is_positive])), len(set(group[is_positive]))
        return cls(
            distinct, np.bincount(places, ~is_positive), np.bincount(places, is_positive), groups
        )

    def threshold(self, aim: Aim) -> float:
        """Return the threshold at which new patients reach the aim, on average."""
        if aim.metric == "specificity":
            sides = (self.positives[::-1], self.negatives[::-1], self.groups[::-1])
            mirrored = ScoreCounts(1 - self.scores[::-1], *sides)
            return 1 - mirrored.threshold(aim._replace(metric="sensitivity"))
        cases = round(self.positives.sum())
        rank = conformal_rank(aim.value, cases, self.groups[1] if aim.by_group else cases)
        last = np.searchsorted(self.positives.cumsum(), max(rank, 1) - 1e-3)
        lower = self.scores[:last][(self.negatives + self.positives)[:last] > 0]
        # Not the score itself, which the rounding of another machine could put on the wrong side.
        halfway = float(self.scores[last] + lower.max(initial=0)) / 2
        # With too few cases for a rank, also take every image that is likelier than the average.
        return halfway if rank else min(halfway, cases / (cases + float(self.negatives.sum())))


def conformal_rank(aim: float, cases: int, independent: int) -> int:
    """Return the place, from the lowest score up, of the first case that must be found.

    A new case scores below the k-th lowest of n with a chance of k / (n + 1). Fewer `independent`
    cases, such as patients with many images, call for a wider margin. It is 0 if none is enough.
    """
    may_miss = ((1 - aim) * (independent + 1) - 1) / independent
    return int(np.clip(math.floor(round(may_miss * cases, 9)) + 1, 0, cases))
