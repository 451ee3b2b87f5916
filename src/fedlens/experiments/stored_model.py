"""A stored run's model on the images of its manifest, fed from the activation cache."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedlens.data.store import image_refs
from fedlens.errors import DataError, ParamsError
from fedlens.experiments.run import Run
from fedlens.models.device import choose_compute
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params


class StoredModel:
    def __init__(self, run: Run, client: str | None = None) -> None:
        network = run.bundle.network(client)
        self.engine = Engine(_on_this_machine(run.params), len(run.bundle.classes), network)
        self.engine.load({}, self.engine.widest_cut)

    def features(self, rows: pd.DataFrame) -> np.ndarray:
        require_files(rows)
        return torch.cat(list(self.engine.features(image_refs(rows)))).cpu().numpy()

    def logits(self, rows: pd.DataFrame) -> np.ndarray:
        require_files(rows)
        return self.engine.logits(image_refs(rows)).numpy()


def by_model(run: Run, rows: pd.DataFrame) -> Iterator[tuple[str | None, pd.DataFrame]]:
    """The rows, under the client whose own model serves them or under None for the shared one."""
    has_own = rows["client"].isin(run.bundle.clients) & rows["split"].isin(("train", "val", "test"))
    yield from rows[has_own].groupby("client")
    if run.bundle.shared and not has_own.all():
        yield None, rows[~has_own]


def require_files(rows: pd.DataFrame) -> None:
    if missing := [path for path in rows["path"].tolist() if not Path(path).is_file()]:
        raise DataError(
            f"{len(missing):,} of the run's images are no longer there, such as {missing[0]}. Put "
            "them back, or work on the machine that trained the run."
        )


def _on_this_machine(params: Params) -> Params:
    """The run may come from a machine with a device that this one lacks."""
    try:
        choose_compute(params.runtime)
    except ParamsError:
        return load_params(params, {"runtime.device": "auto"})
    return params
