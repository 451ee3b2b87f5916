"""The limits, from the sites' sums. No test image has a part in them."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from scipy.special import stdtrit

from fedlens.federation.abstention.site import ODDS_EDGES
from fedlens.models.checkpoint import Arrays
from fedlens.models.likeness import vector_width
from fedlens.models.limits import NO_LIMIT, VERSION, Limits
from fedlens.params import Params
from fedlens.strategies.protocol import Reply, Report, Task

# A limit lies this many deviations from the usual. Quality has heavier tails than a normal law.
_DEVIATIONS = 3.5
# Blur hides a lesion well before the image looks unusual, so its limit lies nearer.
_DEVIATIONS_BELOW = np.array([_DEVIATIONS, _DEVIATIONS, 3, _DEVIATIONS])
# Each lies at least this factor from the usual, for brightness, headroom, sharpness and size.
_LEAST_FACTORS = np.array([2, 2, 1.5, 2])
# Likeness has a longer lower tail than a normal law.
_TAIL, _STANDARD_ERRORS = 1.2, 4
_FEWEST_IMAGES = 5


class Holders(ABC):
    """The sites, each with the model that serves it."""

    refusal: str | None = None
    """Why no feature sums are to be had."""

    @abstractmethod
    def holding(self, split: str) -> Sequence[str]: ...

    @abstractmethod
    def sum(self, split: str, task: Task) -> Arrays: ...

    @abstractmethod
    def ask(self, split: str, task: Task) -> dict[str, Reply]: ...


@dataclass
class LimitsFit:
    """It fits when it is made."""

    sites: Holders
    params: Params
    classes: Sequence[str]
    width: int
    """Of the model's embedding."""
    notes: list[str] = field(default_factory=list)
    usual_split: ClassVar[str] = "train"

    def __post_init__(self) -> None:
        wanted, sites = self.params.evaluate.abstention, self.sites
        on_set = sites.holding("calibration") and self.params.evaluate.calibration.data != "val"
        compares = bool(wanted.unfamiliar and not sites.refusal and sites.holding("val"))
        measures, reference = self._usual_images(compares)
        scores = self._usual_scores("val", reference)
        histogram = (self._usual_scores("calibration", {}) if on_set else scores)["histogram"]
        (count,), (usual_likeness,), (deviation,) = _described(scores["likeness"])
        centre, most_distance = np.zeros(0), 0.0
        if compares and count >= _FEWEST_IMAGES and usual_likeness > deviation:
            centre = reference["centre"] / usual_likeness
            reach = stdtrit(count - 1, 1 - (wanted.unfamiliar or 0)) * math.sqrt(1 + 1 / count)
            # Few patients leave the usual likeness itself in doubt.
            doubt = _STANDARD_ERRORS * deviation / math.sqrt(max(scores["histogram"].sum(), 1))
            least = wanted.tolerance * usual_likeness + doubt
            most_distance = max(_TAIL * reach * deviation, least) / usual_likeness
        elif wanted.unfamiliar:
            why = sites.refusal or (
                f"That takes {_FEWEST_IMAGES} validation images, and enough patients to outweigh "
                "the noise that hides each."
            )
            self.notes.append(f"Images are not compared with the training images' features. {why}")
        least, most = _range(measures)
        self.limits = Limits(
            least_quality=least[:3],
            most_sharpness=most[2],
            least_side=np.minimum(np.exp(least[3]), self.params.data.image.size),
            centre=centre,
            most_distance=np.array(most_distance),
            least_odds=self._conformal(histogram, wanted.level) if wanted.level else np.zeros(0),
            version=np.array(VERSION),
        )

    def facts(self) -> dict[str, Any]:
        """Return what is stored with the limits."""
        settings = self.params.evaluate.abstention.model_dump()
        return {"settings": settings, "notes": self.notes, "answers": self._answers()}

    def _answers(self) -> list[dict[str, object]]:
        """Have each site count its answers."""
        held_out = "test" if self.sites.holding("test") else "val"
        return [
            {"site": name, "split": split, "counts": json.loads(str(reply.report["counts"]))}
            for split in (held_out, "external")
            if self.sites.holding(split)
            for name, reply in self.sites.ask(
                split, Task("count_answers", self.limits.arrays, {"split": split})
            ).items()
        ]

    def _usual_images(self, with_features: bool) -> tuple[np.ndarray, Arrays]:
        if not self.sites.holding(self.usual_split):
            self.notes.append("There are no images to take the limits of quality from.")
            return np.zeros((3, 4)), {}
        sums = self._sum_usual_images({"split": self.usual_split, "features": int(with_features)})
        if not with_features:
            return sums["quality"], {}
        centre = sums["vectors"] / np.linalg.norm(sums["vectors"])
        return sums["quality"], {"centre": centre.astype(np.float32)}

    def _sum_usual_images(self, config: Report) -> Arrays:
        expects: dict[str, tuple[int, ...]] = {"quality": (3, 4)}
        expects |= {"vectors": (vector_width(self.width),)} if config["features"] else {}
        return self.sites.sum("train", Task("usual_training_images", {}, config, expects))

    def _usual_scores(self, split: str, reference: Arrays) -> Arrays:
        if not self.sites.holding(split):
            return {name: np.zeros(shape) for name, shape in self._score_shapes.items()}
        return self._sum_usual_scores(split, reference)

    def _sum_usual_scores(self, split: str, reference: Arrays) -> Arrays:
        task = Task("usual_scores", reference, {"split": split}, self._score_shapes, fine=True)
        return self.sites.sum(split, task)

    @property
    def _score_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"likeness": (3, 1), "histogram": (len(self.classes), len(ODDS_EDGES))}

    def _conformal(self, histogram: np.ndarray, level: float) -> np.ndarray:
        """Conformal risk control (Angelopoulos et al. 2024) in each class, over its groups."""
        groups = histogram.sum(axis=1).round()
        below = histogram.cumsum(axis=1) - histogram
        allowed = below + 1 <= level * (groups[:, None] + 1) + 1e-6
        needed = math.ceil(1 / level - 1 - 1e-9)
        counted = zip(self.classes, groups, strict=True)
        if few := [f"{name} has {count:.0f}" for name, count in counted if count < needed]:
            self.notes.append(
                f"To keep the level of {level:g}, each class needs {needed} patients or groups "
                f"to calibrate on, and {', '.join(few)}. Such a class is never "
                "ruled out, so answers of another class are unsure. Raise data.split.val or "
                "evaluate.abstention.level, or add a calibration set."
            )
        return ODDS_EDGES[(allowed.sum(axis=1) - 1).clip(0)]


def _described(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count = moments[0].round()
    mean = moments[1] / count.clip(1)
    return count, mean, np.sqrt((moments[2] - count * mean**2).clip(0) / (count - 1).clip(1))


def _range(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, mean, deviation = _described(moments)
    below, above = (
        np.where(count, np.maximum(deviations * deviation, np.log(_LEAST_FACTORS)), NO_LIMIT)
        for deviations in (_DEVIATIONS_BELOW, _DEVIATIONS)
    )
    return mean - below, mean + above
