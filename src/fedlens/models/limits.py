"""When a model gives no answer: a poor image, an unfamiliar one, or several plausible classes.

A bundle has its limits in `limits.safetensors`. `predict` and every export apply the same `Checks`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.models.checkpoint import Arrays, prefixed, under
from fedlens.models.measures import APPEARANCE
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import reading

LIMITS = "limits.safetensors"
STATUSES = ("ok", "unsure", "unfamiliar", "poor_quality")
DOUBTS = ("too_dark", "too_bright", "blurred", "unfamiliar")
"""What `Checks` tests, in the order in which it is told. A small image comes before all."""
NO_LIMIT = 1e4
"""Beyond any measure, and within float16."""
VERSION = 2
"""Of how limits are read. A stored model keeps the version that its limits were fitted for.

Version 1 takes an image's detail in all directions for its sharpness, and adds the two squared
distances.
"""


def quality(measures: Tensor, version: int = VERSION) -> Tensor:
    """Pick the logs of brightness, headroom and sharpness."""
    return (
        measures[:, :3] if version == 1 else torch.cat([measures[:, :2], measures[:, -1:]], dim=1)
    )


def directions(features: Tensor) -> Tensor:
    """Their length varies much among usual images, and says little."""
    small = features / (features.abs().amax(1, keepdim=True) + 1e-4)  # No overflow in float16.
    return small / ((small * small).mean(1, keepdim=True).sqrt() + 1e-4)


def log_distance(
    measures: Tensor, features: Tensor, centre: Tensor, whitening: Tensor, version: int = VERSION
) -> Tensor:
    """Combine the Mahalanobis distances of features and appearance from the training images'.

    Their geometric mean lets either speak. In a sum, the wide spread of appearance among usual
    images would drown the features, whose distance varies about half as much and so counts double.
    """
    both = torch.cat([directions(features), measures[:, :APPEARANCE]], dim=1)
    white = functional.linear(both - centre, whitening)
    squares = white * white
    if version == 1:
        return (squares.sum(1) + 1e-4).log() / 2
    of_features, of_pixels = squares[:, :-APPEARANCE].sum(1), squares[:, -APPEARANCE:].sum(1)
    return (of_features + 1e-4).log() / 3 + (of_pixels + 1e-4).log() / 6


def log_odds(logits: Tensor) -> Tensor:
    """Each class against the rest, without the rounding of a probability near 1."""
    others = logits[:, None, :] - NO_LIMIT * logits.new_tensor(np.eye(logits.shape[1]))
    top = others.amax(2)
    return logits - top - (others - top[:, :, None]).exp().sum(2).log()


@dataclass(frozen=True)
class Limits:
    least_quality: np.ndarray
    most_sharpness: np.ndarray
    """Beyond it lies noise."""
    least_side: np.ndarray
    """Of the image's shorter side, in pixels."""
    centre: np.ndarray
    whitening: np.ndarray
    most_distance: np.ndarray
    least_odds: np.ndarray
    """For each class, the log odds from which it is plausible, before any temperature.

    It is empty if the model is never to be unsure.
    """
    version: np.ndarray = field(default_factory=lambda: np.array(1))
    """Files that lack it are of version 1."""

    @property
    def arrays(self) -> Arrays:
        return {name: np.asarray(values, np.float32) for name, values in vars(self).items()}

    def reasons(
        self,
        measures: Tensor,
        sides: np.ndarray,
        features: Tensor,
        logits: Tensor,
        decided: np.ndarray,
    ) -> np.ndarray:
        """For each image, why it gets no answer, or an empty text."""
        margins = Checks(self)(measures.float().cpu(), features.float().cpu(), logits.float().cpu())
        return reasons_from(sides < self.least_side, decided, *(own.numpy() for own in margins))


class Checks(nn.Module):
    least_quality: Tensor
    most_sharpness: Tensor
    centre: Tensor
    whitening: Tensor
    most_distance: Tensor
    least_odds: Tensor

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        arrays = limits.arrays
        self._version = int(arrays.pop("version").item())
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(values))

    def forward(self, measures: Tensor, features: Tensor, logits: Tensor) -> list[Tensor]:
        """Above 0 where each of `DOUBTS` holds and, given a level, where a class is plausible."""
        own = quality(measures, self._version)
        strange = own[:, 2] - self.most_sharpness
        if len(self.whitening):
            distance = log_distance(measures, features, self.centre, self.whitening, self._version)
            strange = torch.maximum(strange, distance - self.most_distance)
        doubts = torch.cat([self.least_quality - own, strange[:, None]], dim=1)
        return [doubts, log_odds(logits) - self.least_odds] if len(self.least_odds) else [doubts]


def reasons_from(
    is_small: np.ndarray,
    decided: np.ndarray,
    doubts: np.ndarray,
    plausible: np.ndarray | None = None,
) -> np.ndarray:
    """An answer is sure if its class is plausible, and no other is. The apps do the same."""
    unsure = np.zeros(len(decided), bool)
    if plausible is not None:
        unsure = ((plausible > 0) != np.eye(plausible.shape[1], dtype=bool)[decided]).any(axis=1)
    return np.select([is_small, *(doubts > 0).T, unsure], ["too_small", *DOUBTS, "unsure"], "")


def status_of(reason: str) -> str:
    return reason if reason in STATUSES else "poor_quality" if reason else "ok"


def stage_name(warmed: bool, shared: bool = False) -> str:
    """Name a model's limits. The shared model has its own where the sites have theirs."""
    return f"{'shared_' if shared else ''}{'warmed' if warmed else 'trained'}"


def write_limits(folder: Path, by_stage: Mapping[str, Limits], facts: dict[str, Any]) -> Path:
    """Store each model's limits under its `stage_name`."""
    arrays = {
        k: a for stage, own in by_stage.items() for k, a in prefixed(stage, own.arrays).items()
    }
    write_arrays(folder / LIMITS, arrays, facts)
    return folder / LIMITS


def read_limits(
    folder: Path, warmed: bool = False, shared: bool = False
) -> tuple[Limits | None, dict[str, Any]]:
    """Return a model's limits, and the facts of their fit. The first release stored none."""
    if not (file := folder / LIMITS).exists():
        return None, {}
    arrays, facts = read_arrays(file)
    with reading(file):
        shared = shared and bool(under(stage_name(False, shared=True), arrays))
        own = under(stage_name(warmed, shared), arrays)
        return Limits(**own) if own else None, dict(facts.get("shared", {}) if shared else facts)
