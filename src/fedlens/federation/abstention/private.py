"""The limits of a private model, from noisy statistics of its validation images."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from fedlens.federation.abstention.fitting import LimitsFit
from fedlens.federation.abstention.site import ODDS_EDGES, AbstentionSite
from fedlens.models.checkpoint import Arrays
from fedlens.models.likeness import vector_width
from fedlens.privacy.held_out import (
    LOG_ODDS,
    Bins,
    HeldOutNoise,
    fit_anywhere,
    fit_by_class,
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
        groups, labels = rows["group"].to_numpy(), self._labels(rows)
        likeness = _LIKENESS.of(self._likeness(rows, arrays))[:, None]
        odds = (LOG_ODDS.of(self._own_odds(rows)), groups, labels, len(self.classes))
        return Reply(
            self.noise.side_by_side("likeness", likeness, groups)
            | self.noise.histograms("odds", *odds)
        )


class PrivateLimitsFit(LimitsFit):
    """It turns each noisy histogram into the sums that its normal law would give."""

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
        expects = histogram_shapes("likeness", 1) | histogram_shapes("odds", len(self.classes))
        sums = self.sites.sum(split, Task("usual_scores", reference, {"split": split}, expects))
        likeness = fit_anywhere(sums["likeness"][0], sums["likeness_facts"], _LIKENESS)
        histogram = [
            law.size * np.diff(ndtr((ODDS_EDGES - law.mean) / law.deviation), append=1)
            for law in fit_by_class(sums["odds"], sums["odds_facts"], None)
        ]
        return {"likeness": likeness.moments[:, None], "histogram": np.array(histogram)}


def abstention_site(noise: HeldOutNoise | None, *parts: Any) -> AbstentionSite:
    return PrivateAbstentionSite(*parts, noise=noise) if noise else AbstentionSite(*parts)
