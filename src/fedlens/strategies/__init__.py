"""How the sites' training is combined: one file for each strategy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedlens.params import Params
from fedlens.params.messages import validated
from fedlens.params.train import Train
from fedlens.plugins import find_class, is_plugin
from fedlens.strategies.base import Strategy
from fedlens.strategies.borrow import Borrow
from fedlens.strategies.centralized import Centralized
from fedlens.strategies.closed_form import ClosedForm
from fedlens.strategies.ditto import Ditto
from fedlens.strategies.fedadagrad import FedAdagrad
from fedlens.strategies.fedadam import FedAdam
from fedlens.strategies.fedavg import FedAvg
from fedlens.strategies.fedbn import FedBN
from fedlens.strategies.fedmri import FedMRI
from fedlens.strategies.fedper import FedPer
from fedlens.strategies.fedprox import FedProx
from fedlens.strategies.fedyogi import FedYogi
from fedlens.strategies.mean_head import MeanHead
from fedlens.strategies.median import Median
from fedlens.strategies.noisy_head import NoisyClosedForm
from fedlens.strategies.scaffold import Scaffold
from fedlens.strategies.standalone import Standalone

if TYPE_CHECKING:
    from fedlens.models.network import Network

STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedadagrad": FedAdagrad,
    "fedyogi": FedYogi,
    "fedadam": FedAdam,
    "fedmri": FedMRI,
    "fedbn": FedBN,
    "scaffold": Scaffold,
    "fedper": FedPer,
    "ditto": Ditto,
    "median": Median,
    "closed_form": ClosedForm,
    "borrow": Borrow,
    "centralized": Centralized,
    "standalone": Standalone,
}


def create_strategy(settings: Train) -> Strategy:
    name = settings.strategy
    if is_plugin(name):
        own = find_class(name, Strategy)
        return own(validated(own.Options, settings.options, "train.options"))
    if name == "auto":  # Until it has chosen, all that is known is that the sites federate.
        return FedAvg(Strategy.Options())
    return STRATEGIES[name](getattr(settings, name, Strategy.Options()))


def create_solver(params: Params, classes: Sequence[str], frozen: Sequence[slice]) -> Strategy:
    """What fits the head in a single round."""
    settings = params.train
    if params.privacy.dp:
        given = settings.class_weights if isinstance(settings.class_weights, dict) else {}
        weights = np.array([given.get(name, 1) for name in classes])
        return NoisyClosedForm(settings.closed_form, weights, frozen)
    if settings.solves_at_sites:
        return Borrow(settings.borrow)
    return (MeanHead if settings.averages_heads else ClosedForm)(settings.closed_form)


def sums_securely(params: Params) -> bool:
    """The two baselines have one party, with nobody to hide its update among."""
    strategy = create_strategy(params.train)
    alone = strategy.pools_data or strategy.trains_alone
    return params.privacy.secure_aggregation is not None and not alone


def unsent_keys(strategy: Strategy, params: Params, network: "Network") -> set[str]:
    """Under DP, buffers never change, and averaging them would still move their last digit."""
    keys = personal_keys(strategy, params.train, network)
    if params.privacy.dp:
        keys |= {key for key, _ in network.named_buffers() if ".backbone." in key}
    return keys


def personal_keys(strategy: Strategy, settings: Train, network: "Network") -> set[str]:
    """The keys of the state dict that never travel, should they train."""
    keys = set(strategy.kept_at_site(network))
    if settings.buffers == "keep" and not (strategy.pools_data or strategy.trains_alone):
        keys |= {key for key, _ in network.named_buffers() if ".backbone." in key}
    return keys
