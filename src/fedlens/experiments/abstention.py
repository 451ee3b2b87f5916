"""A run's limits for abstaining. Simulated sites answer as real ones do, without messages."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlens.data.splits import SPLITS
from fedlens.experiments.calibration import Fit
from fedlens.federation.abstention.fitting import Holders, LimitsFit
from fedlens.federation.abstention.private import PrivateLimitsFit, abstention_site
from fedlens.federation.abstention.site import AbstentionSite
from fedlens.models.adjustment import Adjustment
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.limits import stage_name, write_limits
from fedlens.params import Params
from fedlens.privacy.held_out import HeldOutNoise
from fedlens.progress import log
from fedlens.strategies.protocol import Reply, Task

Load = Callable[[str | None, Arrays], Engine]
"""From a client with a model of its own, or None, and any warmed statistics, to that model."""


def fit_limits(
    bundle: Bundle,
    manifest: pd.DataFrame,
    params: Params,
    load: Load,
    fit: Fit,
    noise: HeldOutNoise | None,
) -> Path:
    """Fit them to the model as `predict` will run it, and store them in the bundle."""
    width = load(next(iter(bundle.clients), None), {}).network.embedding_width
    adjustments = fit.adjustments

    def holders(calibrated: bool, shared: bool) -> Holders:
        rows, rules = manifest, adjustments if calibrated else {}
        if shared:
            rules = {None: rules.get(None, Adjustment())}
            return _Simulated(replace(bundle, clients=()), rows, load, rules, noise)
        if bundle.clients:  # No site's own model serves an external or calibration set.
            rows = manifest[manifest["split"].isin(SPLITS)]
        return _Simulated(bundle, rows, load, rules, noise)

    return store_limits(bundle, params, width, holders, fit)


def store_limits(
    bundle: Bundle,
    params: Params,
    width: int,
    holders: Callable[[bool, bool], Holders],
    calibration: Fit,
) -> Path:
    """Fit limits to the sites' models and, if the run has one too, to the shared one.

    `holders` takes whether the models are calibrated, and whether the shared one is meant. A
    warm-up changes the features, so the model before it has limits of its own.
    """
    by_stage, facts = {}, dict[str, Any]()
    is_warmed = any(view.is_warmed for view in calibration.views.values())
    has_both = bool(calibration.personal) and calibration.shared
    made_up = calibration.made_up
    fitting = partial(PrivateLimitsFit, made_up=made_up) if made_up else LimitsFit
    for shared in (False, True) if has_both else (False,):
        fit = fitting(holders(True, shared), params, bundle.classes, width)
        by_stage[stage_name(is_warmed, shared)] = fit.limits
        if is_warmed:
            before = fitting(holders(False, shared), params, bundle.classes, width)
            by_stage[stage_name(False, shared)] = before.limits
        facts |= {"shared": fit.facts()} if shared else fit.facts()
    was_asked_for = "abstention" in params.evaluate.model_fields_set
    for note in facts["notes"]:
        (log.warning if was_asked_for else log.info)(note)
    return write_limits(bundle.folder, by_stage, facts)


class _Simulated(Holders):
    def __init__(
        self,
        bundle: Bundle,
        manifest: pd.DataFrame,
        load: Load,
        adjustments: Mapping[str | None, Adjustment],
        noise: HeldOutNoise | None,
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
                parts = (rows, bundle.classes, bundle.positive_index, model, own)
                site = abstention_site(noise, *parts)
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
