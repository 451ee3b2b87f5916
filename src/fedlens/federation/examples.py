"""What a site learns from: its images, each with its label or its mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlens.data.images.augment import AugmentedImage, apply_views
from fedlens.data.images.store import ImageRef, image_refs
from fedlens.data.images.true_masks import TrueMask, by_frame, true_masks
from fedlens.models.engine import Engine
from fedlens.models.network import Segmenter
from fedlens.params.data import Image
from fedlens.targets.masks import Masks
from fedlens.targets.target import Target


@dataclass(frozen=True)
class Examples:
    rows: pd.DataFrame
    images: Sequence[ImageRef]
    labels: np.ndarray
    is_known: np.ndarray
    """Which have something to learn from. Under DP, some may be of a class that the run lacks."""

    @classmethod
    def of(cls, rows: pd.DataFrame, target: Target, settings: Image) -> "Examples":
        """Make one of each case or, for masks, of each frame that trains."""
        rows = by_frame(rows) if isinstance(target, Masks) else rows
        labels = target.encode(rows)
        parts = (rows, image_refs(rows), labels, target.is_known(labels))
        if isinstance(target, Masks):
            return MaskExamples(*parts, true_masks(rows, target.classes, settings))
        return cls(*parts)

    def __len__(self) -> int:
        return len(self.images)

    def batch(
        self, engine: Engine, views: Sequence[AugmentedImage], places: np.ndarray
    ) -> tuple[list[Tensor], Tensor]:
        """Return what the network's `features` takes for these views, and their labels."""
        labels = torch.from_numpy(self.labels[places]).to(engine.compute.device)
        return engine.activations(views), labels


@dataclass(frozen=True)
class MaskExamples(Examples):
    masks: Sequence[TrueMask]

    def batch(
        self, engine: Engine, views: Sequence[AugmentedImage], places: np.ndarray
    ) -> tuple[list[Tensor], Tensor]:
        assert isinstance(engine.network, Segmenter)
        side, masks = engine.network.logits_side, (self.masks[place] for place in places)
        shares = torch.from_numpy(np.stack([one.shares(one.image.frame, side) for one in masks]))
        labels = apply_views(shares, views, of_masks=True).to(engine.compute.device)
        return [feed.patches(views) for feed in engine.feeds], labels
