"""A run's limits for abstaining. Simulated sites answer as real ones do, without messages."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedlens.data.splits import SPLITS
from fedlens.federation.abstention.fitting import Holders, LimitsFit
from fedlens.federation.abstention.site import AbstentionSite
from fedlens.models.adjustment import Adjustment
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.limits import write_limits
from fedlens.params import Params
from fedlens.progress import log
from fedlens.strategies.protocol import Reply, Task

Load = Callable[[str | None, Arrays], Engine]
"""From a client with a model of its own, or None, and any warmed statistics, to that model."""


def fit_limits(
    bundle: Bundle,
    manifest: pd.DataFrame,
    params: Params,
    load: Load,
    adjustments: Mapping[str | None, Adjustment],
) -> Path:
    """Fit them to the model as `predict` will run it, and store them in the bundle."""
    width = len(load(next(iter(bundle.clients), None), {}).network.head.feature_mean)
    is_warmed = any(own.statistics for own in adjustments.values())
    as_trained = _Simulated(bundle, manifest, load, {}) if is_warmed else None
    served = _Simulated(bundle, manifest, load, adjustments)
    return store_limits(bundle, params, width, served, as_trained)


def store_limits(
    bundle: Bundle, params: Params, width: int, served: Holders, before_warm_up: Holders | None
) -> Path:
    """A warm-up changes the features, so the model before it has limits of its own."""
    fit = LimitsFit(served, params, bundle.classes, width)
    was_asked_for = "abstention" in params.evaluate.model_fields_set
    for note in fit.notes:
        (log.warning if was_asked_for else log.info)(note)
    by_stage = {"warmed" if before_warm_up else "trained": fit.limits}
    if before_warm_up:
        by_stage["trained"] = LimitsFit(before_warm_up, params, bundle.classes, width).limits
    return write_limits(bundle.folder, by_stage, fit.facts())


class _Simulated(Holders):
    def __init__(
        self,
        bundle: Bundle,
        manifest: pd.DataFrame,
        load: Load,
        adjustments: Mapping[str | None, Adjustment],
    ) -> None:
        self._sites: dict[tuple[str, str], AbstentionSite] = {}
        for (name, takes_part), rows in manifest.groupby(
            ["client", manifest["split"].isin(SPLITS)]
        ):
            owner = name if takes_part and name in bundle.clients else None
            if owner or bundle.shared:
                has_own = takes_part and name in adjustments
                own = adjustments.get(name if has_own else owner, Adjustment())
                model = partial(load, owner, own.statistics)
                site = AbstentionSite(rows, bundle.classes, bundle.positive_index, model, own)
                self._sites |= {(name, split): site for split in rows["split"].unique()}

    def holding(self, split: str) -> list[str]:
        return [name for name, own in self._sites if own == split]

    def ask(self, split: str, task: Task) -> dict[str, Reply]:
        return dict(self._replies(split, task))

    def sum(self, split: str, task: Task) -> Arrays:
        total = {key: np.zeros(shape) for key, shape in task.expects.items()}
        for _, reply in self._replies(split, task):
            for key in total:
                total[key] += reply.arrays[key]
        return total

    def _replies(self, split: str, task: Task) -> Iterator[tuple[str, Reply]]:
        """One at a time, so that memory does not grow with the number of clients."""
        for name in self.holding(split):
            yield name, self._sites[name, split].handlers()[task.name](task.arrays, task.config)
