"""The coordinator's side of training in rounds: who trains, the server step, and when to stop."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedlens.errors import FederationError, listed, plural
from fedlens.federation.sites import Sites, Total, shapes_of
from fedlens.federation.statistic import WEIGHT, Report
from fedlens.methods.base import Budget, Federation, Method, selecting, validation_total
from fedlens.methods.gradient.strategies import STRATEGIES, create_strategy
from fedlens.methods.gradient.strategy import Strategy
from fedlens.methods.gradient.updates import EXTRA, Update, personal_keys
from fedlens.metrics.validation_counts import validation_metrics
from fedlens.models.checkpoint import Arrays, Checkpoint, all_finite, prefixed, under
from fedlens.params import Params
from fedlens.params.schedule import backbone_trains, features_train, plan_round
from fedlens.seeds import generator

if TYPE_CHECKING:
    from fedlens.experiments.run import Run
    from fedlens.models.network import Network

_PAPERS = dict.fromkeys(("fedadagrad", "fedadam", "fedyogi"), "Reddi et al., 2021") | {
    "fedavg": "McMahan et al., 2017",
    "fedprox": "Li et al., 2020",
    "scaffold": "Karimireddy et al., 2020",
}
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}


class Gradient(Method):
    def __init__(self, params: Params, first_head: Method | None) -> None:
        """Set up the rounds. `first_head` solves for the head that they start from, as round 0."""
        super().__init__(params)
        self._first_head, self._settings = first_head, params.train
        self.statistics = (*(first_head.statistics if first_head else ()), Budget, Update)
        self._fewest_sites = 2 if params.sums_securely else 1
        self._stopped_after: int | None = None
        """The last round, where patience or the privacy budget ran out."""
        self._spent_after: dict[str, int] = {}
        """The last round of each site that has reached its privacy budget."""

    @cached_property
    def strategy(self) -> Strategy:
        return create_strategy(self._settings)

    @property
    def trains_alone(self) -> bool:
        return super().trains_alone or self.strategy.trains_alone

    @property
    def pools_data(self) -> bool:
        return super().pools_data or self.strategy.pools_data

    @property
    def personalizes(self) -> bool:
        return self.strategy.personalizes

    @property
    def rounds(self) -> range:
        return range(0 if self._first_head else 1, self._settings.rounds + 1)

    def check(self, network: "Network") -> list[str]:
        self.strategy.check(self.params, network)
        return self.strategy.notes

    def kept_at_site(self, network: "Network") -> set[str]:
        return personal_keys(self.strategy, self.params, network)

    def is_finished(self, federation: Federation) -> bool:
        """Leave out the sites that cannot pay for the round, and stop if too few can."""
        last = federation.round - 1
        if self.params.privacy.dp and self._stopped_after is None:
            replies = self._within_budget(federation).ask(Budget(round=federation.round))
            spent = (name for name, reply in replies.items() if not reply.report["can_train"])
            self._spent_after |= dict.fromkeys(spent, last)
            if len(self._within_budget(federation).members) < self._fewest_sites:
                self._stopped_after = last
        return self._stopped_after is not None

    def fit(self, federation: Federation) -> Checkpoint:
        if self._first_head and federation.round == 0:
            return self._first_head.fit(federation)
        levels = plan_round(self.params, federation.round).levels
        start = federation.model.in_stage(federation.start.untrained[levels])
        request = Update(
            model=federation.sent_along, round=federation.round, kept_round=federation.kept.round
        )
        weights = (self._settings.client_weight(m.train_images) for m in federation.sites.members)
        self.strategy.notes = federation.notes
        model, federation.reports = run_round(
            self.strategy, self._drawn(federation), start, request, sum(weights)
        )
        return model

    def validate(self, federation: Federation) -> Total:
        number, settings = federation.round, self._settings
        total = validation_total(federation, self._stopped_after or number)
        if self._stopped_after is None:
            metrics = validation_metrics(total.arrays, federation.target, self.params.evaluate)
            metric = selecting(federation.target, self.params)
            federation.kept.offer(federation.model, number, metrics, metric, settings)
            if number < settings.rounds and federation.kept.out_of_patience(number, settings):
                self._stopped_after = number
        return total

    def figures(self, history: pd.DataFrame) -> dict[str, float]:
        return self._first_head.figures(history) if self._first_head else {}

    def closing_notes(self, federation: Federation) -> list[str]:
        notes = [
            f"Site '{name}' stopped after round {number}, at its privacy budget."
            for name, number in self._spent_after.items()
        ]
        left, settings = len(self._within_budget(federation).members), self._settings
        if 0 < left < self._fewest_sites:
            notes.append("Training stopped there too: a secure sum takes two sites.")
        if self._stopped_after is not None and left >= self._fewest_sites:
            notes.append(
                f"{federation.owner or 'Training'} stopped after round {self._stopped_after}: "
                f"validation {settings.select_metric} had not improved for {settings.patience} "
                "round(s)."
            )
        return notes

    def snapshot(self) -> tuple[dict[str, Arrays], dict[str, Any]]:
        groups = self._first_head.snapshot()[0] if self._first_head else {}
        facts = {"stopped_after": self._stopped_after, "spent_after": self._spent_after}
        return groups | {"strategy": self.strategy.state}, facts

    def restore(self, arrays: Arrays, facts: dict[str, Any]) -> None:
        self._stopped_after, self._spent_after = (
            facts["stopped_after"],
            facts["spent_after"],
        )
        self.strategy.state = under("strategy", arrays)
        if self._first_head:
            self._first_head.restore(arrays, facts)

    def describe(self, run: "Run", sites: int) -> str:
        first = (
            f"{self._first_head.describe(run, sites)} The rounds began from that head. "
            if self._first_head
            else ""
        )
        return first + " ".join(_sentences(run, sites))

    def _within_budget(self, federation: Federation) -> Sites:
        return federation.sites.where(lambda member: member.name not in self._spent_after)

    def _drawn(self, federation: Federation) -> Sites:
        members = self._within_budget(federation).members
        count = self._settings.clients_drawn(len(federation.sites.members))
        order = generator(self.params.seed, federation.round, "clients").permutation(len(members))
        return federation.sites.where({members[index] for index in order[:count]}.__contains__)


def run_round(
    strategy: Strategy, sites: Sites, start: Checkpoint, request: Update, total_weight: float
) -> tuple[Checkpoint, dict[str, Report]]:
    """Have the sites train, and take the server step. `total_weight` includes those not drawn."""
    extra = prefixed(EXTRA, strategy.broadcast(start.parameters))
    shapes = shapes_of(start.parameters | start.buffers | extra)
    filled = {"model": start.arrays | extra | request.model, "shapes": shapes | {WEIGHT: ()}}
    total = strategy.combine(sites, request.model_copy(update=filled))
    mean = {key: total.arrays[key] / total.arrays[WEIGHT] for key in shapes}
    strategy.absorb(under(EXTRA, mean), float(total.arrays[WEIGHT]) / total_weight)
    # Copies, so that a step that works in place cannot change the checkpoint that is kept.
    stepped = strategy.server_step(
        {key: old.copy() for key, old in start.parameters.items()},
        {key: mean[key] for key in start.parameters},
    )
    parameters = _checked(type(strategy).__name__, start.parameters, stepped)
    buffers = {key: _like(old, mean[key]) for key, old in start.buffers.items()}
    return replace(start, parameters=parameters, buffers=buffers), total.reports


def _checked(name: str, old: Arrays, stepped: Arrays) -> Arrays:
    is_dict = isinstance(stepped, dict)
    if not is_dict or {key: np.shape(a) for key, a in stepped.items()} != shapes_of(old):
        raise FederationError(
            f"The server step of {name} must return an array for each parameter, in its shape."
        )
    with np.errstate(over="ignore"):
        new = {key: _like(array, stepped[key]) for key, array in old.items()}
    if not all_finite(new):
        raise FederationError(f"The server step of {name} gave NaN or infinity. Lower its rate.")
    return new


def _like(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Give new values the old dtype: BatchNorm's counter is an integer scalar."""
    return np.asarray(new if old.dtype.kind == "f" else np.rint(new), dtype=old.dtype)


def _sentences(run: "Run", sites: int) -> Iterator[str]:
    params, train, last = run.params, run.params.train, int(run.history["round"].max())
    section = getattr(train, train.strategy, None) if train.federates else None
    given = section.model_dump() if section else train.options
    options = f" ({', '.join(f'{key} {value}' for key, value in given.items())})" if given else ""
    paper = f" It follows {_PAPERS[train.strategy]}." if train.strategy in _PAPERS else ""
    yield (
        f"Training used the strategy {train.strategy}{options}, for "
        f"{plural(last, 'round')} of {plural(train.local_epochs, 'local epoch')}, with seed "
        f"{params.seed}.{paper}"
    )
    if train.trains_alone:
        yield "Each site trained by itself, and was tested with its own model."
    elif at_a_site := STRATEGIES.get(train.strategy, Strategy).at_a_site:
        yield f"Each site {at_a_site}."
    if train.strategy == "fedmri" and (params.privacy.dp or not features_train(params)):
        yield "Its contrastive term had no effect in this setting."
    if train.federates:
        by_size = train.weighting == "size" and train.strategy != "median"
        drawn = f", and {train.clients_drawn(sites)} of {sites} trained in each round"
        weighted = f"Sites were weighted {'by size' if by_size else 'equally'}"
        yield f"{weighted}{drawn if train.fraction < 1 else ''}."
    if train.quantized_bits:
        bits = plural(train.quantized_bits, "bit")
        yield f"Each update was sent in {bits} for each weight, with unbiased random rounding."
    if last < train.rounds:
        yield f"It ended before the {train.rounds} rounds that were planned."
    settings = ", ".join(_optimizer_settings(params))
    yield f"The optimiser was {_OPTIMIZERS[train.optimizer]}, with {settings}."
    for stage in train.stages_reached:
        changes = stage.model_dump(exclude_none=True, exclude={"from_round"})
        yield f"From round {stage.from_round}: {', '.join(f'{k} {v}' for k, v in changes.items())}."
    kept = f" (round {run.metrics['kept_round']:.0f})" if "kept_round" in run.metrics else ""
    metric = selecting(run.bundle.target, params)
    values = run.history.get(f"val/{metric.key}")
    if train.select == "best" and values is not None and values.notna().any():
        yield f"The round with the best validation {metric.title} was kept{kept}."
    else:
        yield "The last round was kept."
    if train.patience:
        yield f"Training could stop after {plural(train.patience, 'round')} without improvement."


def _optimizer_settings(params: Params) -> Iterator[str]:
    train = params.train
    yield f"learning rate {train.lr:.3g}"
    if train.backbone_lr and backbone_trains(params):
        yield f"{train.backbone_lr:.3g} for the backbone"
    if train.schedule == "cosine":
        yield f"cosine annealing to {train.min_lr:g} over the rounds"
    if train.optimizer == "sgd" and train.momentum:
        yield f"momentum {train.momentum:g}"
    if train.weight_decay:
        yield f"weight decay {train.weight_decay:.3g}"
    if train.clients:
        yield f"settings of their own at {listed(list(train.clients))}"
    if train.loss:
        yield f"the loss {train.loss}"
    if train.buffers == "keep" and backbone_trains(params) and not params.privacy.dp:
        yield "BatchNorm statistics kept at each site"
    sampled = "Poisson-sampled batches of an expected size of at most"
    yield f"{sampled if params.privacy.dp else 'batches of'} {train.batch_size}"
