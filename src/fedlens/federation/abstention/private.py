"""The limits of a private model, from noisy statistics of its validation images."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedlens.federation.abstention.fitting import LimitsFit
from fedlens.federation.abstention.site import ODDS_EDGES, AbstentionSite
from fedlens.metrics.classification import log_odds
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.intervals import labels_and_probabilities
from fedlens.models.checkpoint import Arrays
from fedlens.models.likeness import vector_width
from fedlens.privacy.held_out import (
    Bins,
    HeldOutNoise,
    fit_anywhere,
    histogram_shapes,
)
from fedlens.strategies.protocol import Reply, Report, Task

# The logarithms of brightness, headroom, sharpness and the shorter side.
_QUALITY = (Bins(0, 5.6), Bins(0, 5.6), Bins(-4, 2), Bins(2, 9))
_LIKENESS = Bins(0, 1)


@dataclass(frozen=True)
class PrivateAbstentionSite(AbstentionSite):
    noise: HeldOutNoise = field(kw_only=True)

    def _usual(self, config: Report) -> Reply:
        rows = self._held_out(config)
        quality, groups = self._quality(rows), rows["group"].to_numpy()
        bins = np.column_stack([own.of(x) for own, x in zip(_QUALITY, quality.T, strict=True)])
        sums = self.noise.side_by_side("quality", bins, groups)
        if config["features"]:
            by_group = pd.DataFrame(self._vectors(rows)).groupby(groups).mean()
            sums["vectors"] = self.noise.added("vectors", by_group.sum().to_numpy(float))
        return Reply(sums)

    def usual_scores(self, arrays: Arrays, config: Report) -> Reply:
        rows = self._held_out(config)
        likeness = _LIKENESS.of(self._likeness(rows, arrays))[:, None]
        return Reply(self.noise.side_by_side("likeness", likeness, rows["group"].to_numpy()))


@dataclass
class PrivateLimitsFit(LimitsFit):
    """It turns each noisy histogram into the sums that its normal law would give."""

    made_up: RowScores = field(kw_only=True)
    """The rows that the model was calibrated on."""
    usual_split = "val"

    def _answers(self) -> list[dict[str, object]]:
        return []  # They are exact counts, and would lie in the model.

    def _sum_usual_images(self, config: Report) -> Arrays:
        expects = histogram_shapes("quality", len(_QUALITY))
        expects |= {"vectors": (vector_width(self.width),)} if config["features"] else {}
        sums = self.sites.sum("val", Task("usual_validation_images", {}, config, expects))
        pairs = zip(sums["quality"], _QUALITY, strict=True)
        laws = (fit_anywhere(own, sums["quality_facts"], bins) for own, bins in pairs)
        return sums | {"quality": np.column_stack([law.moments for law in laws])}

    def _sum_usual_scores(self, split: str, reference: Arrays) -> Arrays:
        task = Task("usual_scores", reference, {"split": split}, histogram_shapes("likeness", 1))
        sums = self.sites.sum(split, task)
        likeness = fit_anywhere(sums["likeness"][0], sums["likeness_facts"], _LIKENESS)
        return {"likeness": likeness.moments[:, None], "histogram": self._own_odds(split)}

    def _own_odds(self, split: str) -> np.ndarray:
        rows, edges = self.made_up.tables["trained"], np.append(ODDS_EDGES, np.inf)
        labels, probabilities = labels_and_probabilities(rows[rows["split"] == split], self.classes)
        odds = (log_odds(probabilities[labels == at], at) for at in range(len(self.classes)))
        return np.array([np.histogram(own, edges)[0] for own in odds])

    def _conformal(self, histogram: np.ndarray, level: float) -> np.ndarray:
        if self.made_up.positive is None or len(self.classes) == 2:
            return super()._conformal(histogram, level)
        self.notes.append("This private model is never unsure: only one class's scores are known.")
        return np.zeros(0)


def abstention_site(noise: HeldOutNoise | None, *parts: Any) -> AbstentionSite:
    return PrivateAbstentionSite(*parts, noise=noise) if noise else AbstentionSite(*parts)
