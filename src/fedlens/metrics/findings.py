"""Figures of several findings: each is a problem of two classes, and all count alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedlens.metrics.bounds import mean_basis
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.results import Results
from fedlens.metrics.scores import PooledScores
from fedlens.targets.questions import YES_OR_NO
from fedlens.targets.target import Target


@dataclass(frozen=True)
class PooledFindings(PooledScores):
    target: Target
    parts: Mapping[str, PooledScores]
    """Of each finding that some case was judged on."""
    cases: tuple[int, int]
    resamples: int
    own: tuple[str, ...] = ()
    """The names of the user's metrics."""

    @property
    def size(self) -> tuple[int, int]:
        return self.cases

    @property
    def class_counts(self) -> np.ndarray:
        parts = map(self.parts.get, self.target.classes)
        return np.array([part.class_counts[1] if part else 0 for part in parts])

    @property
    def class_groups(self) -> np.ndarray:
        parts = map(self.parts.get, self.target.classes)
        return np.array([part.class_groups.min() if part else 0 for part in parts])

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        names = (*self.target.metric_keys, *self.own)
        return self._mean([part.estimates for part in self._judged], names)

    @cached_property
    def calibration_errors(self) -> dict[str, Estimate]:
        return self._mean([part.calibration_errors for part in self._judged], ("ece", "brier"))

    @cached_property
    def within_aucs(self) -> dict[str, Estimate]:
        parts = [part.within_aucs for part in self._judged]
        return self._mean(parts, list(dict.fromkeys(name for part in parts for name in part)))

    @property
    def results(self) -> Results:
        curves = {name: part.results.curves.get("yes") for name, part in self.parts.items()}
        return Results(curves={n: c for n, c in curves.items() if c}, cases=self.size[0])

    @property
    def reliability(self) -> pd.DataFrame:
        if not self.parts:
            return pd.DataFrame()
        bins = pd.concat(part.reliability for part in self.parts.values())
        sums = bins[["said", "true"]].mul(bins["count"], axis=0).assign(count=bins["count"])
        total = sums.groupby(level=0).sum()
        return total[["said", "true"]].div(total["count"], axis=0).assign(count=total["count"])

    def of_class(self, column: int) -> dict[str, Estimate]:
        part = self.parts.get(self.target.classes[column])
        return part.estimates if part else self._mean([], YES_OR_NO.metric_keys)

    @property
    def _judged(self) -> list[PooledScores]:
        """The findings that some cases have and others lack. Only those can be told apart."""
        return [part for part in self.parts.values() if part.class_counts.all()]

    def _mean(
        self, parts: Sequence[Mapping[str, Estimate]], names: Sequence[str]
    ) -> dict[str, Estimate]:
        defined = {
            name: [part[name] for part in parts if name in part and not np.isnan(part[name].value)]
            for name in names
        }
        nothing = Estimate(np.nan, np.full(self.resamples, np.nan), groups=0)
        return {name: _mean_of(ones) if ones else nothing for name, ones in defined.items()}


def _mean_of(parts: Sequence[Estimate]) -> Estimate:
    """Average the findings' figures. Their resamples are of the same patients, so they pair up."""
    value = float(np.mean([one.value for one in parts]))
    changes = np.mean([np.nan_to_num(one.draws - one.value) for one in parts], axis=0)
    linear = [np.nan_to_num(one.linear) for one in parts if one.linear is not None]
    mean = replace(
        parts[0],
        value=value,
        draws=value + changes,
        groups=min(one.groups for one in parts),
        linear=np.mean(linear, axis=0) if linear else None,
    )
    if bases := [one.basis for one in parts if one.basis]:
        return mean.on(mean_basis(bases))
    ends = [one.bounds for one in parts if one.bounds]
    return replace(mean, bounds=tuple(np.mean(ends, axis=0).tolist())) if ends else mean
