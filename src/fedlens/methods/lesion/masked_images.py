"""What a site computes for the lesion head, from its training images that have a mask."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedlens.data.images.augment import masks_in_views
from fedlens.data.images.masks import masks_digest, own_mask
from fedlens.data.images.store import image_refs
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
from fedlens.models.locate import lesion_shares
from fedlens.params import Params
from fedlens.storage.files import signature

_IMAGES_TO_SIZE_NOISE = 64


@dataclass(frozen=True)
class MaskedImages:
    rows: pd.DataFrame
    engine: Engine
    params: Params

    @classmethod
    def of(cls, site: Site, model: Arrays) -> "MaskedImages":
        site.load(model)
        return cls(site.with_masks, site.engine, site.params)

    def examples(self, numbers: range = range(1)) -> Iterator[Example]:
        """Give each image's patches and mask, in each of these views."""
        views = [(image, number) for image in image_refs(self.rows) for number in numbers]
        masks = masks_in_views(self.rows, self.params.data.image, numbers)
        return zip(self.engine.patches(views), masks, strict=True)

    def add_up(self) -> Arrays:
        numbers, channels = cached_views(self.params), self.engine.network.lesion_channels
        return lesion_products(channels, self.examples(numbers), len(numbers))

    def products(self) -> Arrays:
        """Return `add_up` from the cache. It is most of a warm run, and the same in each method."""
        numbers, channels = cached_views(self.params), self.engine.network.lesion_channels
        named = [(image.key, number) for image in image_refs(self.rows) for number in numbers]
        key = signature(PRODUCTS_VERSION, named, masks_digest(self.rows))
        products = self.engine.cached(key, product_sizes(channels), self.add_up)
        return products | {MASKS: np.array(len(self.rows))}

    def noisy_heads(self, secret: str) -> Arrays:
        """Solve for lesion heads that hide their images; none if no mask marks a lesion."""
        first = self.rows.groupby("group")["digest"].transform("min")
        sample = self.rows.assign(first=first).sort_values(["first", "digest"])
        sample = sample.head(_IMAGES_TO_SIZE_NOISE)
        examples = list(MaskedImages(sample, self.engine, self.params).examples())
        channels, groups = self.engine.network.lesion_channels, sample["group"].to_numpy()
        return noisy_lesion_heads(channels, self.products(), examples, groups, secret)

    def healthy_peaks(self, least: int = 0) -> np.ndarray:
        """Sum up the peaks that the engine's lesion heads find in images with an empty mask."""
        if self._healthy["group"].nunique() < least:
            return peak_moments([])
        patches = self.engine.patches([(image, 0) for image in image_refs(self._healthy)])
        return peak_moments(
            [float(lesion_shares(self.engine.network, grids).max()) for grids in patches]
        )

    @cached_property
    def _healthy(self) -> pd.DataFrame:
        rows, frame = self.rows, self.params.data.image.frame
        return rows.loc[[not own_mask(row, frame).any() for _, row in rows.iterrows()]]
