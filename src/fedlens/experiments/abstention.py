"""A run's limits for abstaining. Simulated sites compute the same statistics as real ones."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.abstention.fitting import LimitsFit, PrivateLimitsFit
from fedlens.abstention.statistics import ServedImages, ServedModel
from fedlens.data.splits import SPLITS
from fedlens.experiments.calibration import Fit
from fedlens.federation.sites import DirectSites, Member, Sites
from fedlens.models.adjustment import Adjustment, Adjustments
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.limits import stage_name, write_limits
from fedlens.params import Params
from fedlens.params.evaluate import Evaluate
from fedlens.privacy.held_out import HeldOutNoise
from fedlens.progress import log

Load = Callable[[str | None, Arrays], Engine]
"""From a site with a model of its own, or None, and any warmed statistics, to that model."""


def fit_limits(
    bundle: Bundle,
    manifest: pd.DataFrame,
    params: Params,
    load: Load,
    fit: Fit,
    noise: HeldOutNoise | None,
) -> Path:
    """Fit them to the model as `predict` will run it, and store them in the bundle."""

    def holding(which: ServedModel, split: str) -> Sites:
        rows = manifest[(manifest["split"] == split) & bundle.target.knows(manifest)]
        # No site's own model serves an external or a calibration set.
        if split not in SPLITS and bundle.clients and not which.shared:
            rows = rows[:0]
        is_exact = bundle.has_exact_own_models and not which.shared
        parts = (bundle, load, fit.adjustments, None if is_exact else noise)
        return DirectSites(
            {
                Member(name, position, 0, 0): _SimulatedSite(name, images, *parts)
                for position, (name, images) in enumerate(rows.groupby("client"))
                if bundle.shared or name in bundle.clients
            }
        )

    return store_limits(bundle, params, holding, fit)


def store_limits(
    bundle: Bundle,
    params: Params,
    holding: Callable[[ServedModel, str], Sites],
    calibration: Fit,
    refusal: str | None = None,
) -> Path:
    """Fit limits to the sites' models and, if the run has one too, to the shared one.

    `holding` gives the sites that have such a model, and images of a split. A warm-up changes the
    features, so the model before it has limits of its own.
    """

    def fitted(calibrated: bool, shared: bool) -> LimitsFit:
        which = ServedModel(
            calibrated=calibrated, shared=calibration.views[None].plain if shared else None
        )
        parts = (partial(holding, which), which, params, bundle.classes, refusal)
        if bundle.privacy and (shared or not bundle.privacy.shared_only):
            return PrivateLimitsFit(*parts, made_up=calibration.made_up)
        return LimitsFit(*parts)

    by_stage, facts = {}, dict[str, Any]()
    is_warmed = any(view.is_warmed for view in calibration.views.values())
    for shared in (False, True) if calibration.personal and calibration.shared else (False,):
        by_stage[stage_name(is_warmed, shared)] = (fit := fitted(True, shared)).limits
        if is_warmed:
            by_stage[stage_name(False, shared)] = fitted(False, shared).limits
        facts |= {"shared": fit.facts()} if shared else fit.facts()
    log_notes(params, facts["notes"])
    if bundle.has_exact_own_models:  # Theirs have no noise, so they lie apart as the models do.
        write_limits(bundle.own_folder, by_stage, facts)
        by_stage, facts = {stage_name(False): by_stage[stage_name(False, True)]}, facts["shared"]
    return write_limits(bundle.folder, by_stage, facts)


def log_notes(params: Params, notes: Iterable[str]) -> None:
    is_default = params.evaluate.abstention == Evaluate().abstention
    for note in notes:
        (log.info if is_default else log.warning)(note)


@dataclass(frozen=True)
class _SimulatedSite:
    name: str
    rows: pd.DataFrame
    bundle: Bundle
    load: Load
    adjustments: Adjustments
    noise: HeldOutNoise | None

    @property
    def is_private(self) -> bool:
        return self.noise is not None

    def served(self, which: ServedModel, split: str, with_features: bool) -> ServedImages:
        bundle, is_own = self.bundle, split in SPLITS and not which.shared
        owner = self.name if is_own and self.name in bundle.clients else None
        rules = self.adjustments if which.calibrated else {}
        rule = rules.get(self.name if is_own and self.name in rules else owner, Adjustment())
        model = partial(self.load, owner, rule.statistics)
        return ServedImages(self.rows, bundle.target, model, rule, self.noise)
