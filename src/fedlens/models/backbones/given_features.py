"""The backbone `features`, for features that were computed elsewhere."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from fedlens.data.images import vectors
from fedlens.data.sources.feature_table import vector_files
from fedlens.errors import DataError, ParamsError
from fedlens.models.backbones.base import Backbone
from fedlens.params import Params, base
from fedlens.params.model import GIVEN_FEATURES, Model


class GivenFeatures(Backbone):
    class Options(base.Options):
        width: int = 0

    pixel_mean, pixel_std = (0, 0, 0), (1, 1, 1)

    def build(self, image_size: int) -> Iterable[nn.Module]:
        if not 0 < self.options.width <= vectors.MOST_FEATURES:
            raise ParamsError("Set model.options.width to the number of features at the sites.")
        return []

    def load_pretrained(self) -> None:
        """Load nothing, since it has no weights."""

    def forward(self, images: Tensor) -> Tensor:
        squares = (images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        features = np.zeros((len(images), self.options.width), np.float32)
        for row, square in zip(features, squares, strict=True):
            if not vectors.is_packed(square):  # As when its width or speed is measured.
                continue
            if len(vector := vectors.unpacked(square)) != len(row):
                raise DataError(
                    f"The model takes {len(row):,} features, and a table has {len(vector):,}. "
                    "Compute them all with one backbone."
                )
            row[:] = vector
        return torch.from_numpy(features).to(images.device)


def with_width(params: Params) -> Model:
    """Return the `model` section, with the number of given features if a table here tells it."""
    model, paths = params.model, (source.path for source in params.data.sites.values())
    table = next((path for path in paths if path and path.is_file()), None)
    if model.backbone != GIVEN_FEATURES or model.options or table is None:
        return model
    return model.model_copy(update={"options": {"width": vectors.width_of(vector_files(table)[0])}})
