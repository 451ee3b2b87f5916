"""A site's side of a round: it trains, and sends its weighted change of the model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from pydantic import Field

from fedlens.federation.quantization import quantize
from fedlens.federation.site import FINE_TUNED, OWN_LAYERS, Site
from fedlens.federation.statistic import (
    REMEMBERS,
    WEIGHT,
    Reply,
    Report,
    Shapes,
    Size,
    Statistic,
    require_finite,
)
from fedlens.methods.base import selecting, validation_cases
from fedlens.methods.gradient.local_training import train_locally
from fedlens.methods.gradient.loss import case_losses
from fedlens.methods.gradient.strategies import create_strategy
from fedlens.methods.gradient.strategy import LocalRound, LocalRule, Strategy
from fedlens.metrics.intervals import exact_values
from fedlens.models.checkpoint import Arrays, Checkpoint, prefixed, under
from fedlens.params import Params
from fedlens.params.schedule import RoundPlan, plan_fine_tuning
from fedlens.seeds import generator

if TYPE_CHECKING:
    from fedlens.federation.private_site import PrivateSite
    from fedlens.models.network import Network

EXTRA = "extra"
"""The prefix of the arrays that belong to the strategy, and not to the model."""

Optimise = Callable[[LocalRule, LocalRound, RoundPlan], Report]


class Update(Statistic):
    name, message_type = "train", "train"
    reveals = (
        "Its weighted change of the model, rounded if `train.update_bits` is set, its buffers and "
        "the strategy's own arrays. Beside the sum: its training loss and any steps that float16 "
        "skipped or, under DP, its epsilon"
    )

    round: int
    kept_round: int = 0
    shapes: dict[str, tuple[int, ...]] | None = Field(default=None, exclude=True)

    @property
    def expects(self) -> Shapes | None:
        return self.shapes

    def compute(self, site: Site) -> Reply:
        return self._train(site, partial(_optimise, site, self.position))

    def private(self, site: "PrivateSite") -> Reply:
        from fedlens.methods.gradient.dp_sgd import train_privately  # Opacus is slow to import.

        charge = site.round_charge(self.round)

        def optimise(rule: LocalRule, local: LocalRound, plan: RoundPlan) -> Report:
            work = (site.engine, rule, local, site.train, site.params, plan)
            train_privately(*work, site.units, charge, site.secret(self.position, plan.number))
            return {}  # The training loss has no noise, so it stays here.

        reply = site.charged(
            self.name, self.round, self.model, charge, lambda: self._train(site, optimise).arrays
        )
        return replace(reply, report=reply.report | self._remembers(site))

    def _train(self, site: Site, optimise: Optimise) -> Reply:
        params, network = site.params, site.engine.network
        strategy = create_strategy(params.train)
        personal = personal_keys(strategy, params, network)
        remembered = site.memory.recall(self.round - 1)
        own_layers = under(OWN_LAYERS, remembered)
        model = self.model | {key: a for key, a in own_layers.items() if key in personal}
        plan = site.load(model, self.round)
        local = _local_round(site, model, plan, under(EXTRA, remembered))
        report = optimise(strategy, local, plan)
        with torch.no_grad():
            extra = strategy.finish(local)

        trained = network.checkpoint()
        if rule := strategy.own_rule():
            site.load(self.model | own_layers, self.round)
            optimise(rule, local, plan)
            own_layers |= _trained_arrays(network)
        else:
            own_layers |= {key: a for key, a in trained.arrays.items() if key in personal}
        require_finite(own_layers, site.name)
        sent = trained.without(personal | never_updated(params, network))
        update = weighted_update(local.start_arrays, sent, site.weight, extra)
        require_finite(update, site.name)
        if bits := params.train.quantized_bits:
            rng = generator(params.seed, self.position, self.round, "rounding")
            update = quantize(update, sent.buffers.keys(), bits, rng)
        remembered = prefixed(OWN_LAYERS, own_layers) | prefixed(EXTRA, local.memory)
        site.memory.keep(remembered, self.round, self.kept_round)
        return Reply(update, report | self._remembers(site))

    def _remembers(self, site: Site) -> Report:
        return {REMEMBERS: 1} if site.memory.has(self.round) else {}


class FineTune(Statistic):
    name, size, summed = "fine_tune", Size.FEW, False
    reveals = "Nothing. It trains a copy of the kept model for itself"

    round: int

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.train.fine_tunes

    def compute(self, site: Site) -> Reply:
        own_layers = site.own_layers(self.round)
        plan = plan_fine_tuning(site.params, self.round, site.name)
        site.load(model := self.model | own_layers, self.round)
        local = _local_round(site, model, plan, {})
        _optimise(site, self.position, Strategy(Strategy.Options()), local, plan)
        tuned = require_finite(_trained_arrays(site.engine.network), site.name)
        amounts = sorted(site.params.train.fine_tune.amounts)
        tried = [_moved(local.start_arrays, tuned, amount) for amount in amounts]
        best = tried[len(tried) // 2]
        if len(tried) > 1 and len(site.val):
            best = max(tried, key=lambda arrays: self._rank(site, model | arrays))
        site.memory.keep_named(FINE_TUNED, own_layers | best)
        return Reply()

    def _rank(self, site: Site, model: Arrays) -> tuple[float, float]:
        site.load(model, self.round)
        values = exact_values(validation_cases(site), site.target, site.params.evaluate)
        metric = selecting(site.target, site.params)
        return np.nan_to_num(metric.sign * values[metric.key]), -values["loss"]


def _moved(start: Arrays, end: Arrays, amount: float) -> Arrays:
    """Go part of the way between two models, as in Wortsman et al. 2022, arXiv 2109.01903."""
    if amount == 1:
        return end
    return {k: np.asarray(start[k] + amount * (a - start[k]), a.dtype) for k, a in end.items()}


def weighted_update(
    start: Arrays, trained: Checkpoint, weight: int, extra: Arrays | None = None
) -> Arrays:
    """Return a site's part of a round's sum.

    Buffers go as values, not changes: a rounded change could make a small variance negative.
    """
    changes = {key: new - start[key] for key, new in trained.parameters.items()}
    parts = changes | trained.buffers | prefixed(EXTRA, extra or {})
    return {key: np.asarray(a * weight) for key, a in parts.items()} | {WEIGHT: np.array(weight)}


def personal_keys(strategy: Strategy, params: Params, network: "Network") -> set[str]:
    """Return the keys of the state dict that never travel, should they train."""
    keys = set(strategy.kept_at_site(network))
    keeps_buffers = params.train.buffers == "keep" and params.train.federates
    return keys | _backbone_buffers(network) if keeps_buffers else keys


def never_updated(params: Params, network: "Network") -> set[str]:
    """Return the buffers under DP. They never change, and averaging would move their last digit."""
    return _backbone_buffers(network) if params.privacy.dp else set()


def _backbone_buffers(network: "Network") -> set[str]:
    return {key for key, _ in network.named_buffers() if ".backbone." in key}


def _optimise(
    site: Site, position: int, rule: LocalRule, local: LocalRound, plan: RoundPlan
) -> Report:
    return dict(train_locally(site.engine, rule, local, site.train, site.params, plan, position))


def _local_round(site: Site, model: Arrays, plan: RoundPlan, memory: Arrays) -> LocalRound:
    network, untrained = site.engine.network, site.engine.untrained[plan.levels]
    start, weights = untrained.parameters | untrained.buffers, site.class_weights(model, site.train)
    return LocalRound(
        network,
        {key: model.get(key, array) for key, array in start.items()},
        None if weights is None else torch.tensor(weights).float().to(network.device),
        received=under(EXTRA, model),
        memory=memory,
        loss=case_losses(site.target, site.params.train),
    )


def _trained_arrays(network: "Network") -> Arrays:
    trained = network.checkpoint()
    return trained.parameters | trained.buffers
