"""A stored run's model on the images of its manifest."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedlens.data.images.store import ImageStore, image_refs
from fedlens.data.splits import SPLITS
from fedlens.errors import DataError, ParamsError
from fedlens.evaluation.lesions import score_images
from fedlens.experiments.run import Run
from fedlens.models.checkpoint import Arrays
from fedlens.models.device import choose_compute
from fedlens.models.engine import Engine
from fedlens.models.inference import Pixels
from fedlens.models.network import Network
from fedlens.params import Params, load_params
from fedlens.storage.cache import Cache


class StoredModel:
    """As it was trained, and fed from the activation cache."""

    def __init__(
        self, run: Run, client: str | None = None, statistics: Arrays | None = None
    ) -> None:
        """Load a model. `statistics` are those of a warm-up, in place of its own."""
        self._run, self._client, self._statistics = run, client, statistics or {}

    @cached_property
    def engine(self) -> Engine:
        bundle = self._run.bundle
        (network := bundle.network(self._client)).restore(self._statistics)
        engine = Engine(on_this_machine(self._run), len(bundle.classes), network)
        engine.load({}, engine.least_frozen_stage)
        return engine

    def features(self, rows: pd.DataFrame) -> np.ndarray:
        require_files(rows)
        return torch.cat(list(self.engine.features(image_refs(rows)))).cpu().numpy()

    def against_masks(self, rows: pd.DataFrame) -> pd.DataFrame:
        require_files(rows)
        return score_images(self.engine, rows, self._run.bundle.classes)

    def scores(self, rows: pd.DataFrame) -> np.ndarray:
        require_files(rows)
        return self.engine.scores(rows, self._run.bundle.target)


class StoredPixels(Pixels):
    """A run's images as its network takes them, in float32 and past the activation cache."""

    def __init__(self, run: Run) -> None:
        params = load_params(on_this_machine(run), {"runtime.precision": "float32"})
        self._run, self._compute = run, choose_compute(params.runtime)
        store = ImageStore(run.bundle.image, Cache(params.runtime.cache_gb))
        super().__init__(store, self._compute.device)

    def network(self, client: str | None) -> Network:
        return self._compute.place(self._run.bundle.network(client))

    def of(self, rows: pd.DataFrame) -> Tensor:
        require_files(rows)
        return super().of(rows)


def by_model(run: Run, rows: pd.DataFrame) -> Iterator[tuple[str | None, pd.DataFrame]]:
    """Group the rows by the site whose own model serves them, or None for the shared one."""
    has_own = rows["client"].isin(run.bundle.clients) & rows["split"].isin(SPLITS)
    yield from rows[has_own].groupby("client")
    if run.bundle.shared and not has_own.all():
        yield None, rows[~has_own]


def missing_files(rows: pd.DataFrame) -> list[str]:
    return [path for path in rows["path"].tolist() if not Path(path).is_file()]


def require_files(rows: pd.DataFrame) -> None:
    if missing := missing_files(rows):
        raise DataError(
            f"{len(missing):,} of the run's images are no longer there, such as {missing[0]}. Put "
            "them back, or work on the machine that trained the run."
        )


def on_this_machine(run: Run) -> Params:
    """Return the run's params for this machine, which may lack the device that trained it."""
    try:
        choose_compute(run.params.runtime)
    except ParamsError:
        return load_params(run.params, {"runtime.device": "auto"})
    return run.params
