"""The one loop that scores images, fed from the activation cache or from pixels."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlens.data.images.augment import AugmentedImage, to_input
from fedlens.data.images.store import ImageStore, image_refs
from fedlens.models.case_inputs import case_activations
from fedlens.models.device import Compute
from fedlens.models.kernels import run_frozen
from fedlens.models.network import Network, Outputs
from fedlens.progress import track

EVALUATION_BATCH = 16

Feed = Iterable[Sequence[Tensor]]
"""For each batch, the output of each branch's frozen prefix."""


def infer(network: Network, feed: Feed, compute: Compute | None = None) -> Iterator[Outputs]:
    """Batch by batch. The branches run at the precision of `compute`, and the head in float32."""
    network.eval()
    for activations in feed:
        with torch.no_grad(), compute.autocast() if compute else nullcontext():
            outputs = network.outputs(activations)
        yield outputs


def joined(batches: Iterable[Outputs]) -> Outputs:
    """Put batches together, on the CPU."""
    return Outputs(*(torch.cat(parts).cpu() for parts in zip(*batches, strict=True)))


def logits_of(network: Network, feed: Feed, compute: Compute | None = None) -> Tensor:
    """Return the logits, in float64 on the CPU."""
    parts = [outputs.logits.cpu() for outputs in infer(network, feed, compute)]
    return torch.cat(parts or [torch.zeros(0, len(network.head.bias))]).double()


def from_pixels(network: Network, batches: Iterable[Tensor]) -> Feed:
    """Past the cache, for a network whose frozen layers may have changed, or for new images."""
    for images in batches:
        yield run_frozen(network.alone, images, all(one.is_vit for one in network.branches))


@dataclass
class Pixels:
    """A manifest's images as a network takes them."""

    store: ImageStore
    device: torch.device

    def of(self, rows: pd.DataFrame) -> Tensor:
        return self.from_squares(list(self.store.each(image_refs(rows))))

    def from_squares(self, squares: Sequence[np.ndarray]) -> Tensor:
        return to_input(squares, self.store.settings, self.device)

    def logits(self, network: Network, rows: pd.DataFrame) -> np.ndarray:
        starts = track(range(0, len(rows), EVALUATION_BATCH), "Scoring")
        cases = [(case, 0) for case in image_refs(rows)]
        if any(case.others for case, _ in cases):
            network.freeze_all()

        @torch.no_grad()
        def of_images(views: Sequence[AugmentedImage]) -> list[Tensor]:
            images = self.from_squares(list(self.store.each(image for image, _ in views)))
            return [branch.frozen_output(images) for branch in network.branches]

        parts = (cases[start : start + EVALUATION_BATCH] for start in starts)
        return logits_of(network, (case_activations(network, p, of_images) for p in parts)).numpy()
