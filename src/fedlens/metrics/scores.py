"""The figures of one model on one split, for any kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedlens.metrics.intervals import Estimate
from fedlens.metrics.results import Results


class PooledScores(ABC):
    """Over some sites together. What a kind of target lacks is empty."""

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """Cases or patients, and their groups."""

    @property
    @abstractmethod
    def class_counts(self) -> np.ndarray: ...

    @property
    @abstractmethod
    def class_groups(self) -> np.ndarray:
        """The groups of each class, as `Target.groups_by_class` counts them."""

    @property
    def rarest_class_groups(self) -> int:
        """The number of groups in the rarest class that is present."""
        return int(min(self.class_groups[self.class_groups > 0], default=0))

    @property
    @abstractmethod
    def estimates(self) -> dict[str, Estimate]: ...

    @property
    @abstractmethod
    def results(self) -> Results: ...

    @property
    def calibration_errors(self) -> dict[str, Estimate]:
        return {}

    @property
    def within_aucs(self) -> dict[str, Estimate]:
        """The AUCs over the pairs that share a `site`, or a `client`, where there are several."""
        return {}

    @property
    def headline(self) -> dict[str, Estimate]:
        """The AUC within sites, where the site alone predicts the label."""
        return {}

    @property
    def reliability(self) -> pd.DataFrame:
        return pd.DataFrame()

    @property
    def positive_shares(self) -> tuple[float, float] | None:
        """The positive class's mean probability and true share, if they are known."""
        return None

    def of_class(self, column: int) -> dict[str, Estimate]:
        """Return the metrics of one class against the rest."""
        return {}


@dataclass(frozen=True)
class PooledTerms(PooledScores):
    """For a target whose metrics are all sums of terms, as a number's and a mask's are."""

    figures: Mapping[str, Estimate]
    cases: tuple[int, int]
    rows: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Empty where the sites are real."""

    @property
    def size(self) -> tuple[int, int]:
        return self.cases
