"""The activation cache: a frozen prefix runs once for each view of each image."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import timm
import torch
from torch import Tensor

from fedlens.data.images.augment import (
    AUGMENT_VERSION,
    FIRST_FRESH_VIEW,
    View,
    apply_views,
    to_input,
)
from fedlens.data.images.store import ImageStore
from fedlens.models.branch import Branch
from fedlens.models.device import Compute
from fedlens.plugins import is_plugin
from fedlens.progress import log, track
from fedlens.storage.cache import Cache
from fedlens.storage.files import signature

# The prefix always gets batches of exactly this size. Kernels round differently at different
# sizes, and a recomputed activation must equal the cached one to the last bit.
CHUNK = {"cpu": 8, "mps": 32, "cuda": 64}


class Activations:
    """The outputs of a branch's present prefix: from memory, from disk, or computed."""

    def __init__(self, branch: Branch, store: ImageStore, cache: Cache, compute: Compute) -> None:
        self._branch, self._store, self._cache, self._compute = branch, store, cache, compute
        self.chunk = CHUNK[compute.device.type]
        self.digest = branch.prefix_digest()
        shape = (1, 3, branch.image_size, branch.image_size)
        probe = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        output = self._prefix(probe.to(compute.device))
        # A user's code can change while its name and weights stay. Its output then tells.
        code = hashlib.sha256(output.half().cpu().numpy().tobytes()).hexdigest()
        self.name = signature(
            store.signature, store.settings.intensity, AUGMENT_VERSION, self.digest, str(compute),
            self.chunk, timm.__version__, torch.__version__,
            is_plugin(branch.blueprint.name) and code,
        )  # fmt: skip
        self._shelf = cache.shelf(self.name, output.shape[1:], np.float32, True)
        self.computed = 0

    def batch(self, views: Sequence[View]) -> Tensor:
        if self._bypasses_cache(views[0]):
            return self._prefix(self._images(views))
        found = {view: self._shelf.get(_key(view)) for view in views}
        missing = [view for view, activation in found.items() if activation is None]
        for start in range(0, len(missing), self.chunk):
            chunk = missing[start : start + self.chunk]
            for view, activation in zip(chunk, self._run(chunk), strict=True):
                self._shelf.put(_key(view), activation)
                found[view] = activation
        batch = np.stack([found[view] for view in views])  # type: ignore[misc]
        return torch.from_numpy(batch).to(self._compute.device)

    def warm(self, views: Iterable[View]) -> None:
        """Compute what is missing in full chunks, for as long as there is room to keep it."""
        if self._cache.full:
            return
        missing = self.missing(views)
        if (size := len(missing) * self._shelf.entry_bytes) > 1e9:
            log.info(f"Caching {size / 1e9:.1f} GB of activations (cap {self._cache.cap / 1e9:g})")
        # Looked for again as we go, since another process may be filling the same shelf.
        left = (
            v for v in track(missing, "Running the frozen layers") if _key(v) not in self._shelf
        )
        while chunk := list(islice(left, self.chunk)):
            pairs = zip(chunk, self._run(chunk), strict=True)
            kept = [self._shelf.put(_key(view), activation) for view, activation in pairs]
            if not all(kept):
                return

    def missing(self, views: Iterable[View]) -> list[View]:
        """Those that belong in the cache and are not there."""
        wanted = (view for view in dict.fromkeys(views) if not self._bypasses_cache(view))
        return [view for view in wanted if _key(view) not in self._shelf]

    def _bypasses_cache(self, view: View) -> bool:
        return self._branch.level == "none" or view[1] >= FIRST_FRESH_VIEW

    def _run(self, chunk: Sequence[View]) -> np.ndarray:
        self.computed += len(chunk)
        padded = [*chunk, *[chunk[0]] * (self.chunk - len(chunk))]
        return self._prefix(self._images(padded))[: len(chunk)].float().contiguous().cpu().numpy()

    def _images(self, views: Sequence[View]) -> Tensor:
        pixels = [self._store.get(image) for image, _ in views]
        return apply_views(to_input(pixels, self._store.settings, self._compute.device), views)

    def _prefix(self, images: Tensor) -> Tensor:
        with torch.no_grad(), self._compute.autocast():
            return self._branch.prefix(images)


def _key(view: View) -> str:
    return f"{view[0].key}-{view[1]}"
