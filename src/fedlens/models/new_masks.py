"""A model's masks for new images, in each file's own size and geometry."""

import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from fedlens.data.images.augment import to_input
from fedlens.data.images.decode import fit_square, load_frames, naming, read_header
from fedlens.data.images.formats import choose_frame, is_volume, without_suffix
from fedlens.errors import StorageError, readable_name
from fedlens.models.activations import CHUNK
from fedlens.models.bundle import Bundle
from fedlens.models.lesion_maps import labels_of
from fedlens.models.limits import AbstentionThresholds
from fedlens.models.measures import measure_squares
from fedlens.models.network import Network, Outputs
from fedlens.models.outlines import laid_back, square_maps
from fedlens.storage.files import staged, writing
from fedlens.targets.masks import Masks

if TYPE_CHECKING:
    from fedlens.data.images.volumes import Volume


class Frame(NamedTuple):
    maps: np.ndarray
    """(labels, height, width)."""
    measures: Tensor
    embedding: Tensor
    side: int
    """The shorter one, as it is shown."""


@dataclass(frozen=True)
class NewImage:
    bundle: Bundle
    pixels: Iterable[np.ndarray]
    """Each frame, as a viewer shows it."""
    shape: Sequence[int] | None = None
    """A frame's stored height and width, where its pixels need not be square."""
    volume: "Volume | None" = None

    @classmethod
    def of(cls, path: Path, bundle: Bundle) -> "NewImage":
        """Open all frames for a model of masks, and the one that it reads for any other."""
        if bundle.outcome.kind != "mask":
            return cls(bundle, [bundle.load_image(path)])
        with naming(path):
            header, chosen = read_header(path, bundle.image.frame), bundle.image.frame
        frames = range(header.frames) if chosen is None else [choose_frame(header.frames, chosen)]
        pixels = load_frames(path, frames, bundle.image.fixed_window or bundle.window)
        if not is_volume(path):
            return cls(
                bundle, pixels, header.stored_size[::-1] if header.format == "DICOM" else None
            )
        from fedlens.data.images.volumes import Volume  # Slow to import.

        volume = Volume(path)
        return cls(bundle, pixels, volume.slice_shape, volume if chosen is None else None)

    @torch.no_grad()
    def outlined(self, network: Network) -> Iterator[Frame]:
        settings, frames = self.bundle.image, iter(self.pixels)
        while wholes := list(islice(frames, CHUNK[network.device.type])):
            squares = [fit_square(whole, settings) for whole in wholes]
            patches, embeddings = network.extract(to_input(squares, settings, network.device))
            seen = (square_maps(network, patches), measure_squares(squares), embeddings.cpu())
            for whole, maps, *described in zip(wholes, *seen, strict=True):
                height, width = whole.shape[:2]
                maps = laid_back(maps, (width, height), self.shape or (height, width), settings)
                yield Frame(maps, described[0], described[1], min(width, height))

    def as_stored(self, frames: np.ndarray) -> np.ndarray:
        if self.volume:
            return self.volume.as_stored(frames)
        return frames[0] if len(frames) == 1 else frames

    def answer(
        self, network: Network, limits: AbstentionThresholds | None, file: Path | None
    ) -> pd.DataFrame:
        """Return its row of `predict`, and write its mask to `file` with the fitting suffix."""
        target = Masks(self.bundle.classes)
        frames = [one._replace(maps=labels_of(one.maps)) for one in self.outlined(network)]
        labels = np.stack([one.maps for one in frames])
        shares = np.array([np.mean(labels == n + 1) for n in range(len(target.classes))])
        row = dict(zip(target.answer_columns, (target.in_words(shares), *shares), strict=True))
        if file:
            row["mask"] = str(readable_name(self._write(labels, file)))
        if limits is None:
            return pd.DataFrame([row]).assign(reason="")
        measures = torch.stack([one.measures for one in frames]).mean(0, keepdim=True)
        embedding = torch.stack([one.embedding for one in frames]).mean(0, keepdim=True)
        outputs, sides = Outputs(embedding, embedding[:, :0], embedding), np.array([frames[0].side])
        return pd.DataFrame([row]).assign(
            reason=limits.reasons(measures, sides, outputs, 0 * sides)
        )

    def _write(self, labels: np.ndarray, file: Path) -> Path:
        values = np.array([0, *mask_values(self.bundle.classes, bool(self.volume))])
        labels = values.astype(np.min_scalar_type(values.max()))[labels]
        if self.volume:
            suffix, content = ".nii.gz", self.volume.mask_file(labels)
        else:
            (first, *others), buffer = map(Image.fromarray, labels), io.BytesIO()
            pages = {"save_all": True, "append_images": others, "compression": "tiff_deflate"}
            first.save(buffer, "TIFF", **pages) if others else first.save(buffer, "PNG")
            suffix, content = ".tif" if others else ".png", buffer.getvalue()
        file = file.with_name(file.name + suffix)
        # It may be the work of someone who drew it.
        if file.exists() and file.read_bytes() != content:
            raise StorageError(f"{file} exists, and holds another mask. Name another folder.")
        with writing(file.parent), staged(file) as scratch:
            scratch.write_bytes(content)
        return file


def mask_values(labels: Sequence[str], is_nifti: bool) -> list[int]:
    """Return each label's own number if all have one, and else its place; one alone is white."""
    if all(name.isdecimal() and 0 < int(name) < 2**16 for name in labels):
        return [*map(int, labels)]
    return [255] if len(labels) == 1 and not is_nifti else [*range(1, len(labels) + 1)]


def mask_places(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Name each image's mask, without a suffix. The folders that tell the images apart stay."""
    paths = [path.absolute() for path in paths]
    common = len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    places = [Path(*path.parent.parts[common:], without_suffix(path.name)) for path in paths]
    owners = Counter(place for place, _ in set(zip(places, paths, strict=True)))
    return [
        folder / place.with_name(f"{place.name if owners[place] == 1 else path.name}_mask")
        for place, path in zip(places, paths, strict=True)
    ]
