"""The strategies that come with fedlens."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np
import torch
from timm.layers import RmsNorm, RmsNorm2d
from torch import Tensor, nn
from torch.nn import functional

from fedlens.errors import ParamsError
from fedlens.federation.sites import Sites, Total
from fedlens.federation.statistic import WEIGHT, Statistic
from fedlens.methods.gradient.strategy import Batch, LocalRound, Strategy
from fedlens.models.checkpoint import Arrays
from fedlens.params import Params
from fedlens.params.messages import validated
from fedlens.params.schedule import features_train
from fedlens.params.strategies import (
    DittoOptions,
    FedAdagradOptions,
    FedAdamOptions,
    FedMRIOptions,
    FedProxOptions,
    FedYogiOptions,
    MedianOptions,
    ScaffoldOptions,
)
from fedlens.params.train import Train
from fedlens.plugins import find_class, is_plugin

if TYPE_CHECKING:
    from fedlens.models.network import Network


class FedProx(Strategy):
    """FedProx: Li et al. 2020, Federated Optimization in Heterogeneous Networks."""

    Options = FedProxOptions

    def adjust_gradients(self, local: LocalRound) -> None:
        """Add the gradient of mu/2 |w - w0|^2."""
        for name, parameter in local.parameters.items():
            local.gradient(name).add_(parameter - local.start[name], alpha=self.options.mu)


class Ditto(Strategy):
    """Ditto: Li et al. 2021, Fair and Robust Federated Learning Through Personalization."""

    Options = DittoOptions
    personalizes = True
    at_a_site = "also trained a model of its own, near the shared one, and was tested with it"

    def own_rule(self) -> FedProx:
        """Pull the site's own model towards the round's global one, while it trains on."""
        return FedProx(self.options)


class Adaptive(Strategy, ABC):
    """What the server optimisers of Reddi et al. 2021, Adaptive Federated Optimization, share.

    Both moments start at zero, as in Flower, also for layers that a later stage unfreezes.
    """

    @property
    def local_lr_factor(self) -> float:
        return self.options.eta_l

    @abstractmethod
    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray: ...

    def rate(self, step: int) -> float:
        return self.options.eta

    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        beta1, state, stepped = self.options.beta1, self.state, {}
        state["steps"] = np.asarray(state.get("steps", 0) + 1)
        rate = self.rate(int(state["steps"]))
        for key, change in mean_change.items():
            first = beta1 * state.get(f"first/{key}", 0) + (1 - beta1) * change
            second = self.second_moment(state.get(f"second/{key}", np.zeros(())), change**2)
            state[f"first/{key}"], state[f"second/{key}"] = first, second
            stepped[key] = parameters[key] + rate * first / (np.sqrt(second) + self.options.tau)
        return stepped


class FedAdagrad(Adaptive):
    Options = FedAdagradOptions

    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray:
        return old + squared_change


class FedYogi(Adaptive):
    Options = FedYogiOptions

    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray:
        return old - (1 - self.options.beta2) * squared_change * np.sign(old - squared_change)


class FedAdam(Adaptive):
    Options = FedAdamOptions

    def second_moment(self, old: np.ndarray, squared_change: np.ndarray) -> np.ndarray:
        return self.options.beta2 * old + (1 - self.options.beta2) * squared_change

    def rate(self, step: int) -> float:
        options = self.options
        if not options.bias_correction:
            return options.eta
        power = step + 1  # As Flower has it; Adam's own correction uses the step.
        return options.eta * (1 - options.beta2**power) ** 0.5 / (1 - options.beta1**power)


class FedMRI(FedProx):
    """FedMRI, as the OCTA paper defines it: FedProx's term and a contrastive one."""

    Options = FedMRIOptions

    def check(self, params: Params, network: "Network") -> None:
        if params.privacy.dp:
            self.notes.append(
                "FedMRI's contrastive term is off under DP, since its negatives would be other "
                "private images. This run equals FedProx."
            )
        elif not features_train(params):
            self.notes.append(
                "Only the head trains, so FedMRI's contrastive term has no gradient and this run "
                "equals FedProx. Lower model.freeze to use the term."
            )

    def objective(self, batch: Batch) -> Tensor:
        loss = super().objective(batch)
        has_negatives = len(batch.labels) > 1  # Never under DP, which shows it one image at a time.
        if not (self.options.contrastive_weight and has_negatives and batch.features.requires_grad):
            return loss
        term = info_nce(batch.features, batch.start_features, self.options.temperature)
        return loss + self.options.contrastive_weight * term


def info_nce(local: Tensor, anchors: Tensor, temperature: float) -> Tensor:
    """Return a loss that wants each row nearer to its own anchor than to the others'."""
    local, anchors = (functional.normalize(rows.float().flatten(1)) for rows in (local, anchors))
    similarity = local @ anchors.T
    diagonal = torch.arange(len(local), device=local.device)
    return functional.cross_entropy(similarity / temperature, diagonal)


_NORMALISATIONS = (
    nn.modules.batchnorm._NormBase,  # BatchNorm and InstanceNorm
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
    RmsNorm,
    RmsNorm2d,
)


class FedBN(Strategy):
    """FedBN: Li et al. 2021, which keeps the normalisation layers at each site."""

    at_a_site = "kept its own normalisation layers, and was tested with them"

    def check(self, params: Params, network: "Network") -> None:
        if not self.kept_at_site(network) & network.checkpoint().arrays.keys():
            raise ParamsError(
                "fedbn keeps the normalisation layers at each site, and none of them trains here, "
                "so it would equal fedavg. Lower model.freeze, or choose another strategy."
            )

    def kept_at_site(self, network: "Network") -> set[str]:
        return {
            f"{path}.{key}"
            for path, module in network.named_modules()
            if isinstance(module, _NORMALISATIONS)
            for key in module.state_dict()
        }


class FedPer(Strategy):
    """FedPer: Arivazhagan et al. 2019, Federated Learning with Personalization Layers."""

    at_a_site = "kept its own head, and was tested with it"

    def check(self, params: Params, network: "Network") -> None:
        if params.train.solves_a_head:
            raise ParamsError("fedper shares no head to start from. Leave train.head_start out.")
        if not features_train(params):
            self.notes.append(
                "Only the head trains, and FedPer keeps it at each site. So the sites share just "
                "the features' mean and scale, and any lesion head. Lower model.freeze for more."
            )

    def kept_at_site(self, network: "Network") -> set[str]:
        return {f"head.{name}" for name, _ in network.head.named_parameters()}


class Scaffold(Strategy):
    """SCAFFOLD: Karimireddy et al. 2020, Stochastic Controlled Averaging for Federated Learning.

    A site's control variate is the mean of its uncorrected gradients over the round. With plain
    SGD that is the paper's option II, and unlike (x - y) / (K lr), it is still a gradient under
    Adam.
    """

    Options = ScaffoldOptions

    def __init__(self, options: ScaffoldOptions) -> None:
        super().__init__(options)
        self._corrections: dict[str, Tensor] = {}
        self._gradient_sums: dict[str, Tensor] = {}
        self._steps = 0

    def adjust_gradients(self, local: LocalRound) -> None:
        self._steps += 1
        for name, control in local.received.items():
            gradient = local.gradient(name)
            if self._steps == 1:
                correction = torch.as_tensor(control - local.memory.get(name, 0))
                self._corrections[name] = torch.empty_like(gradient).copy_(correction)
                self._gradient_sums[name] = torch.zeros_like(gradient)
            self._gradient_sums[name] += gradient
            gradient += self._corrections[name]

    def finish(self, local: LocalRound) -> Arrays:
        changes = {name: np.zeros_like(control) for name, control in local.received.items()}
        for name, total in self._gradient_sums.items():
            control = (total / self._steps).cpu().numpy()
            changes[name], local.memory[name] = control - local.memory.get(name, 0), control
        return changes

    def broadcast(self, parameters: Arrays) -> Arrays:
        return {key: self.state.get(key, np.zeros_like(array)) for key, array in parameters.items()}

    def absorb(self, mean: Arrays, share: float) -> None:
        for key, change in mean.items():
            self.state[key] = np.asarray(self.state.get(key, 0) + share * change, np.float32)

    def server_step(self, parameters: Arrays, mean_change: Arrays) -> Arrays:
        return {key: old + self.options.eta * mean_change[key] for key, old in parameters.items()}


class Median(Strategy):
    """The median or trimmed mean of each weight: Yin et al. 2018, arXiv 1803.01498."""

    Options = MedianOptions

    def combine(self, sites: Sites, task: Statistic) -> Total:
        """Trim each weight. Sites count alike, or a faulty one could claim to be the largest."""
        replies = sites.ask(task)
        updates, count = [reply.arrays for reply in replies.values()], len(replies)
        if not (trimmed := min(int(self.options.trim * count), (count - 1) // 2)):
            self.notes.append(f"With {count} site(s) in a round, none is trimmed from the mean.")
        arrays = {}
        for key in updates[0]:
            ranked = np.sort([update[key] / update[WEIGHT] for update in updates], axis=0)
            arrays[key] = ranked[trimmed : count - trimmed].mean(axis=0)
        return Total(arrays, {name: reply.report for name, reply in replies.items()})


STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": Strategy,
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
}


def create_strategy(settings: Train) -> Strategy:
    """Make the strategy that the params name. The baselines, and fine-tuning, use FedAvg's."""
    if is_plugin(name := settings.strategy):
        plugin = find_class(name, Strategy)
        return plugin(validated(plugin.Options, settings.options, "train.options"))
    return STRATEGIES.get(name, Strategy)(getattr(settings, name, Strategy.Options()))
