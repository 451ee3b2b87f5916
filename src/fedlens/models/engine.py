"""A network on its device, fed from the caches. All simulated sites in a process share one."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedlens.data.store import ImageRef, ImageStore
from fedlens.models.activations import Activations, View
from fedlens.models.device import choose_compute
from fedlens.models.network import build_network
from fedlens.params import Params
from fedlens.storage.cache import Cache
from fedlens.storage.files import signature

EVALUATION_BATCH = 16


class Engine:
    def __init__(self, params: Params, classes: int) -> None:
        self.compute = choose_compute(params.runtime)
        self.network = self.compute.place(build_network(params, classes)).eval()
        cache = Cache(params.runtime.cache_gb)
        self.store = ImageStore(params.data.image, cache)
        self._feeds = [
            Activations(branch, self.store, cache, self.compute) for branch in self.network.branches
        ]
        self.frozen_digest = signature(*(feed.digest for feed in self._feeds))

    @property
    def views_computed(self) -> int:
        """Prefix outputs that were not in the cache."""
        return sum(feed.computed for feed in self._feeds)

    def warm(self, views: Iterable[View]) -> None:
        wanted = list(views)
        for feed in self._feeds:
            feed.warm(wanted)

    def activations(self, views: Sequence[View]) -> list[Tensor]:
        return [feed.batch(views) for feed in self._feeds]

    def features(self, images: Sequence[ImageRef]) -> Iterator[Tensor]:
        """The head's input for the unaugmented images, batch by batch."""
        views = [(image, 0) for image in images]
        self.warm(views)
        self.network.eval()
        for start in range(0, len(views), EVALUATION_BATCH):
            with torch.no_grad(), self.compute.autocast():
                batch = self.network.features(
                    self.activations(views[start : start + EVALUATION_BATCH])
                )
            yield batch.float()

    @torch.no_grad()
    def probabilities(self, images: Sequence[ImageRef]) -> np.ndarray:
        logits = torch.cat([self.network.head(batch) for batch in self.features(images)])
        return logits.cpu().double().softmax(dim=1).numpy()
