"""What a site computes for the lesion head, from its training images that have a mask."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlens.data.images.augment import masks_in_views
from fedlens.data.images.masks import marks_nothing, masks_digest
from fedlens.data.images.store import image_refs
from fedlens.data.images.true_masks import by_frame, true_masks
from fedlens.federation.site import Site
from fedlens.methods.lesion.ridge import (
    MASKS,
    PRODUCTS_VERSION,
    Example,
    lesion_products,
    noisy_lesion_heads,
    peak_moments,
    product_sizes,
)
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine, cached_views
from fedlens.params import Params
from fedlens.storage.columns import MASK_LABELS
from fedlens.storage.files import signature

_IMAGES_TO_SIZE_NOISE, _FRAMES_TO_SIZE_NOISE = 64, 256


@dataclass(frozen=True)
class MaskedImages:
    rows: pd.DataFrame
    engine: Engine
    params: Params
    classes: tuple[str, ...] = ()
    """In a study of masks, its labels."""

    @classmethod
    def of(cls, site: Site, model: Arrays) -> "MaskedImages":
        site.load(model)
        return cls(site.with_masks, site.engine, site.params, site.classes)

    @property
    def labels(self) -> int:
        return len(self.classes) if self.params.segments else 1

    @cached_property
    def frames(self) -> pd.DataFrame:
        """One row for each example."""
        return by_frame(self.rows) if self.params.segments else self.rows

    def examples(self, numbers: range = range(1)) -> Iterator[Example]:
        """Give each image's patches and mask, in each of these views."""
        views = [(image, number) for image in image_refs(self.frames) for number in numbers]
        return zip(self.engine.patches(views), self._masks(numbers), strict=True)

    def _masks(self, numbers: range) -> Iterator[Tensor]:
        settings = self.params.data.image
        if not self.params.segments:
            return masks_in_views(self.rows, settings, numbers)
        masks = true_masks(self.frames, self.classes, settings)  # Its ridge has no other views.
        return (torch.from_numpy(one.shares(one.image.frame, settings.size)) for one in masks)

    def add_up(self) -> Arrays:
        numbers, channels = cached_views(self.params), self.engine.network.lesion_channels
        return lesion_products(channels, self.examples(numbers), len(numbers), self.labels)

    def products(self) -> Arrays:
        """Return `add_up` from the cache, where pooled training finds the parts of its sites."""
        by_client = (replace(self, rows=own) for _, own in self.rows.groupby("client"))
        parts = (one._cached() for one in (by_client if len(self.rows) else [self]))
        return reduce(lambda total, part: {key: total[key] + part[key] for key in part}, parts)

    def _cached(self) -> Arrays:
        numbers, channels = cached_views(self.params), self.engine.network.lesion_channels
        named = [(image.key, number) for image in image_refs(self.frames) for number in numbers]
        labels = [self.classes, *self.rows[MASK_LABELS]] if self.params.segments else []
        key = signature(PRODUCTS_VERSION, named, masks_digest(self.rows), *labels)
        products = self.engine.cached(key, product_sizes(channels, self.labels), self.add_up)
        return products | {MASKS: np.array(len(self.frames))}

    def noisy_heads(self, secret: str) -> Arrays:
        """Solve for lesion heads that hide their images; none if no mask marks a lesion."""
        first = self.rows.groupby("group")["digest"].transform("min")
        sample = self.rows.assign(first=first).sort_values(["first", "digest"])
        sample = sample.head(_IMAGES_TO_SIZE_NOISE)
        # Whole volumes, since a patient's slices pull the head together.
        sample = replace(self, rows=sample).frames.head(_FRAMES_TO_SIZE_NOISE)
        examples = list(replace(self, rows=sample).examples())
        channels, groups = self.engine.network.lesion_channels, sample["group"].to_numpy()
        return noisy_lesion_heads(channels, self.products(), examples, groups, secret, self.labels)

    def healthy_peaks(self, least: int = 0) -> np.ndarray:
        """Sum up the peaks that the engine's lesion heads find in images with an empty mask."""
        if self._healthy["group"].nunique() < least:
            return peak_moments([])
        patches = self.engine.patches([(image, 0) for image in image_refs(self._healthy)])
        maps = (self.engine.network.lesion_shares([g[None] for g in grids]) for grids in patches)
        return peak_moments([float(shares.sum(1).max()) for shares in maps])

    @cached_property
    def _healthy(self) -> pd.DataFrame:
        rows, settings = self.frames, self.params.data.image
        if self.params.segments:
            return rows.loc[[not mask.any() for mask in self._masks(range(1))]]
        return rows.loc[[marks_nothing(row, settings) for row in rows.itertuples()]]
