"""The activation cache: a frozen prefix runs once for each view of each image."""

from collections.abc import Iterable, Sequence

import numpy as np
import timm
import torch
from torch import Tensor

from fedlens.data.augment import apply_view
from fedlens.data.store import ImageRef, ImageStore
from fedlens.models.device import Compute
from fedlens.models.network import Branch, to_input
from fedlens.progress import log, track
from fedlens.storage.cache import Cache
from fedlens.storage.files import signature

View = tuple[ImageRef, int]

# The prefix always gets batches of exactly this size. Kernels round differently at different
# sizes, and a recomputed activation must equal the cached one to the last bit.
CHUNK = {"cpu": 8, "mps": 32, "cuda": 64}


class Activations:
    """One branch's prefix outputs: from memory, from disk, or computed."""

    def __init__(self, branch: Branch, store: ImageStore, cache: Cache, compute: Compute) -> None:
        self._branch, self._store, self._cache, self._compute = branch, store, cache, compute
        self._chunk = CHUNK[compute.device.type]
        self.digest = branch.prefix_digest()
        blank = np.zeros((branch.image_size, branch.image_size, 3), np.uint8)
        name = signature(
            store.signature, self.digest, str(compute), self._chunk,
            timm.__version__, torch.__version__,
        )  # fmt: skip
        self._shelf = cache.shelf(name, self._prefix([blank]).shape[1:], np.float32, True)
        self.computed = 0

    def batch(self, views: Sequence[View]) -> Tensor:
        if self._branch.level == "none":
            return self._prefix(self._pixels(views))
        found = {view: self._shelf.get(_key(view)) for view in views}
        missing = [view for view, activation in found.items() if activation is None]
        for start in range(0, len(missing), self._chunk):
            chunk = missing[start : start + self._chunk]
            for view, activation in zip(chunk, self._run(chunk), strict=True):
                self._shelf.put(_key(view), activation)
                found[view] = activation
        batch = np.stack([found[view] for view in views])  # type: ignore[misc]
        return torch.from_numpy(batch).to(self._compute.device)

    def warm(self, views: Iterable[View]) -> None:
        """Compute what is missing in full chunks, for as long as there is room to keep it."""
        if self._branch.level == "none" or self._cache.full:
            return
        missing = [view for view in dict.fromkeys(views) if _key(view) not in self._shelf]
        if (size := len(missing) * self._shelf.entry_bytes) > 1e9:
            log.info(f"Caching {size / 1e9:.1f} GB of activations (cap {self._cache.cap / 1e9:g})")
        for start in track(range(0, len(missing), self._chunk), "Running the frozen layers"):
            chunk = missing[start : start + self._chunk]
            pairs = zip(chunk, self._run(chunk), strict=True)
            kept = [self._shelf.put(_key(view), activation) for view, activation in pairs]
            if not all(kept):
                return

    def _run(self, chunk: Sequence[View]) -> np.ndarray:
        self.computed += len(chunk)
        pixels = self._pixels(chunk)
        padded = pixels + [pixels[0]] * (self._chunk - len(chunk))
        return self._prefix(padded)[: len(chunk)].float().contiguous().cpu().numpy()

    def _pixels(self, views: Sequence[View]) -> list[np.ndarray]:
        return [np.ascontiguousarray(apply_view(self._store.get(i), n)) for i, n in views]

    def _prefix(self, pixels: Sequence[np.ndarray]) -> Tensor:
        with torch.no_grad(), self._compute.autocast():
            return self._branch.prefix(to_input(pixels, self._compute.device))


def _key(view: View) -> str:
    return f"{view[0].key}-{view[1]}"
