"""When a model gives no answer: a poor image, an unfamiliar one, or several plausible classes.

A bundle has its limits in `limits.safetensors`. `predict` and every export apply the same `Checks`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedlens.models.checkpoint import Arrays, prefixed, under
from fedlens.models.measures import APPEARANCE, directions, unit_vectors
from fedlens.models.network import Outputs
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import reading

LIMITS = "limits.safetensors"
STATUSES = ("ok", "unsure", "unfamiliar", "poor_quality")
REJECT_REASONS = ("too_dark", "too_bright", "blurred", "unfamiliar")
"""What `Checks` tests, in the order in which it is told. A small image comes before all."""
NO_LIMIT = 1e4
"""Beyond any measure, and within float16."""
VERSION = 2
"""Of how limits are read. A stored model keeps the version that its limits were fitted for.

Version 1 takes an image's detail in all directions for its sharpness. Its distance is
Mahalanobis's, from an exact mean and covariance, which tell who trained.
"""


def quality(measures: Tensor, version: int = VERSION) -> Tensor:
    """Pick the logs of brightness, headroom and sharpness."""
    return (
        measures[:, :3] if version == 1 else torch.cat([measures[:, :2], measures[:, -1:]], dim=1)
    )


def vectors_of_version_1(measures: Tensor, features: Tensor) -> Tensor:
    return torch.cat([directions(features), measures[:, :APPEARANCE]], dim=1)


def log_odds(logits: Tensor) -> Tensor:
    """Return each class against the rest, without the rounding of a probability near 1."""
    others = logits[:, None, :] - NO_LIMIT * logits.new_tensor(np.eye(logits.shape[1]))
    top = others.amax(2)
    return logits - top - (others - top[:, :, None]).exp().sum(2).log()


@dataclass(frozen=True)
class AbstentionThresholds:
    least_quality: np.ndarray
    most_sharpness: np.ndarray
    """Beyond it lies noise."""
    least_side: np.ndarray
    """Of the image's shorter side, in pixels."""
    centre: np.ndarray
    """A noisy mean of unit vectors, scaled so that a usual image's likeness is 1; or empty."""
    most_distance: np.ndarray
    least_odds: np.ndarray
    """For each class, the log odds from which it is plausible, before any temperature.

    It is empty if the model is never to be unsure.
    """
    version: np.ndarray = field(default_factory=lambda: np.array(1))
    """Files that lack it are of version 1."""
    whitening: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """Only version 1 has it."""

    @property
    def names_patients(self) -> bool:
        return bool(self.version == 1 and self.centre.size)

    def without_centre(self) -> "AbstentionThresholds":
        """Return these limits without the distance, so that only noise is unfamiliar."""
        return replace(self, centre=np.zeros(0), whitening=np.zeros((0, 0)))

    @property
    def arrays(self) -> Arrays:
        return {name: np.asarray(values, np.float32) for name, values in vars(self).items()}

    def reasons(
        self, measures: Tensor, sides: np.ndarray, outputs: Outputs, decided: np.ndarray
    ) -> np.ndarray:
        """Give each image its reason for getting no answer, or an empty text."""
        margins = RejectionHead(self)(measures.float().cpu(), outputs)
        return reasons_from(
            sides < self.least_side, decided, *(margin.numpy() for margin in margins)
        )


class RejectionHead(nn.Module):
    least_quality: Tensor
    most_sharpness: Tensor
    centre: Tensor
    whitening: Tensor
    most_distance: Tensor
    least_odds: Tensor

    def __init__(self, limits: AbstentionThresholds) -> None:
        super().__init__()
        arrays = limits.arrays
        self._version = int(arrays.pop("version").item())
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(values))

    def forward(self, measures: Tensor, outputs: Outputs) -> list[Tensor]:
        """Above 0 where each of `DOUBTS` holds and, given a level, where a class is plausible."""
        image_quality = quality(measures, self._version)
        ood_score = image_quality[:, 2] - self.most_sharpness
        if len(self.centre):
            ood_score = torch.maximum(
                ood_score, self._distance(measures, outputs) - self.most_distance
            )
        doubts = torch.cat([self.least_quality - image_quality, ood_score[:, None]], dim=1)
        if not len(self.least_odds):
            return [doubts]
        return [doubts, log_odds(outputs.logits) - self.least_odds]

    def _distance(self, measures: Tensor, outputs: Outputs) -> Tensor:
        if self._version > 1:
            return 1 - (unit_vectors(measures, outputs.embedding) * self.centre).sum(1)
        offsets = vectors_of_version_1(measures, outputs.features) - self.centre
        return (functional.linear(offsets, self.whitening).square().sum(1) + 1e-4).log() / 2


def reasons_from(
    is_small: np.ndarray,
    decided: np.ndarray,
    doubts: np.ndarray,
    plausible: np.ndarray | None = None,
) -> np.ndarray:
    """Give each image its reason for getting no answer.

    An answer is sure if its class is plausible, and no other is. The apps do the same.
    """
    unsure = np.zeros(len(decided), bool)
    if plausible is not None:
        unsure = ((plausible > 0) != np.eye(plausible.shape[1], dtype=bool)[decided]).any(axis=1)
    return np.select(
        [is_small, *(doubts > 0).T, unsure], ["too_small", *REJECT_REASONS, "unsure"], ""
    )


def status_of(reason: str) -> str:
    return reason if reason in STATUSES else "poor_quality" if reason else "ok"


def stage_name(warmed: bool, shared: bool = False) -> str:
    """Name a model's limits. The shared model has its own where the sites have theirs."""
    return f"{'shared_' if shared else ''}{'warmed' if warmed else 'trained'}"


def write_limits(
    folder: Path, by_stage: Mapping[str, AbstentionThresholds], facts: dict[str, Any]
) -> Path:
    """Store each model's limits under its `stage_name`."""
    arrays = {
        k: a
        for stage, limits in by_stage.items()
        for k, a in prefixed(stage, limits.arrays).items()
    }
    write_arrays(folder / LIMITS, arrays, facts)
    return folder / LIMITS


def limits_in(arrays: Arrays) -> dict[str, AbstentionThresholds]:
    """Undo `write_limits`: from a file's arrays to the limits of each stage."""
    stages = dict.fromkeys(key.partition("/")[0] for key in arrays)
    return {stage: AbstentionThresholds(**under(stage, arrays)) for stage in stages}


def read_limits(
    folder: Path, warmed: bool = False, shared: bool = False
) -> tuple[AbstentionThresholds | None, dict[str, Any]]:
    """Return a model's limits, and the facts of their fit. The first release stored none."""
    if not (file := folder / LIMITS).exists():
        return None, {}
    arrays, facts = read_arrays(file)
    with reading(file):
        shared = shared and bool(under(stage_name(False, shared=True), arrays))
        stage_arrays = under(stage_name(warmed, shared), arrays)
        return AbstentionThresholds(**stage_arrays) if stage_arrays else None, dict(
            facts.get("shared", {}) if shared else facts
        )
