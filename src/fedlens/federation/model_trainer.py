"""Training one model, with all sites or with one alone, and choosing the round that is kept."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from fedlens.errors import DataError, ParamsError
from fedlens.metrics.validation_counts import validation_metrics, validation_shapes
from fedlens.models.checkpoint import Arrays, Checkpoint, prefixed, under
from fedlens.params import Params
from fedlens.params.schedule import Levels, centres_features, plan_round, uses_rings
from fedlens.params.train import Train
from fedlens.seeds import generator
from fedlens.strategies import (
    create_solver,
    create_strategy,
    personal_keys,
    sums_securely,
    unsent_keys,
)
from fedlens.strategies.base import Round
from fedlens.strategies.lesion import average_lesion_heads, fit_lesion_heads, fit_outline_cut
from fedlens.strategies.noisy_head import fit_noisy_lesion_heads
from fedlens.strategies.protocol import CLASS_COUNTS, Report, Sites, Task, Total
from fedlens.strategies.standardize import centre_privately, standardize

if TYPE_CHECKING:
    from fedlens.models.engine import Engine


_PARTS = ("parameters", "buffers", "constants")


@dataclass(frozen=True)
class Start:
    """What the coordinator knows of the model before the first round."""

    untrained: dict[Levels, Checkpoint]
    """For each stage's cut, the arrays that travel."""
    frozen_columns: list[slice]
    """The features of each branch that is fully frozen at first."""
    features: Arrays
    """For each of `model.features`, which of the head's inputs are of that kind."""
    lesion_channels: dict[str, int]
    frozen_digest: str
    classes: int
    personal: bool
    """Whether each site has layers or buffers of its own."""
    shared: bool
    """Whether training ends with a model that serves any site."""
    notes: list[str]
    inherited: Arrays = field(default_factory=dict)
    """What `train.start_from` has trained."""

    @classmethod
    def of(cls, params: Params, engine: "Engine") -> "Start":
        """It also lets the strategy refuse the model."""
        network, strategy = engine.network, create_strategy(params.train)
        engine.load({}, engine.widest_cut)
        strategy.check(params, network)
        if params.train.solves_a_head and not network.head.has_closed_form:
            raise ParamsError(
                f"There is no closed form for {network.head.wording}. Choose another "
                "train.strategy, and leave train.head_start out."
            )
        personal = personal_keys(strategy, params.train, network)
        widest = engine.untrained[engine.widest_cut]
        unsent = unsent_keys(strategy, params, network)
        return cls(
            {levels: arrays.without(unsent) for levels, arrays in engine.untrained.items()},
            network.frozen_columns(next(iter(engine.untrained)), uses_rings(params)),
            network.feature_kinds,
            network.lesion_channels,
            engine.frozen_digest,
            network.head.classes,
            bool(personal & widest.arrays.keys())
            or strategy.personalizes
            or params.train.fine_tunes,
            not (strategy.trains_alone or personal & widest.parameters.keys()),
            strategy.notes,
        )


@dataclass
class Selection:
    """Which round's model is kept, and when to stop. Only validation metrics reach it."""

    checkpoint: Checkpoint
    round: int = 0
    best_round: int = 0
    best_rank: tuple[float, float] = (-math.inf, -math.inf)
    blind: bool = False
    """Whether the metric that finds the best round is undefined."""

    def offer(
        self, checkpoint: Checkpoint, number: int, validation: Mapping[str, float], settings: Train
    ) -> None:
        metric = settings.select_metric
        value = validation.get(metric, math.nan)
        self.blind = math.isnan(value)
        if self.blind:
            self.best_round = number
        elif (
            rank := (-value if metric == "loss" else value, -validation["loss"])
        ) > self.best_rank:
            self.best_rank, self.best_round = rank, number
        if settings.select == "last" or self.best_round == number:
            self.checkpoint, self.round = checkpoint, number

    def out_of_patience(self, number: int, settings: Train) -> bool:
        """After this round. Earlier stages do not count, or a run could end before it unfreezes."""
        waited = number - max(self.best_round, settings.last_stage_from - 1)
        return settings.patience is not None and waited >= settings.patience


@dataclass
class ModelTrainer:
    client: str | None
    sites: Sites
    params: Params
    start: Start
    classes: Sequence[str]
    sent_along: Arrays = field(default_factory=dict)
    stopped_after: int | None = None
    """The last round, where patience or the privacy budget ran out."""
    spent_after: dict[str, int] = field(default_factory=dict)
    """The last round of each site that has reached its privacy budget."""

    def __post_init__(self) -> None:
        self.training_sites = self.sites.where(lambda member: member.train_images)
        self.validators = self.sites.where(lambda member: member.val_images)
        self.strategy = create_strategy(self.params.train)
        self.solver = create_solver(self.params, self.classes, self.start.frozen_columns)
        first = next(iter(self.start.untrained.values()))
        self.current = Checkpoint({}, {}, self.start.inherited).in_stage(first)
        self.kept = Selection(self.current)
        self._fewest = 2 if sums_securely(self.params) else 1

    def prepare(self) -> None:
        """The sums that come before any training."""
        if self.start.lesion_channels and not self.params.train.keeps_the_head:
            self._fit_lesion_heads()
        if centres_features(self.params):
            centre = centre_privately if self.params.privacy.dp else standardize
            self.current = centre(self.training_sites, self.current, self.start.frozen_columns)
            self.kept = Selection(self.current)
        if self.params.train.class_weights == "balanced":
            expects = {CLASS_COUNTS: (self.start.classes,)}
            self.sent_along = self.training_sites.sum(Task("count_classes", expects=expects)).arrays

    def _fit_lesion_heads(self) -> None:
        is_private = self.params.privacy.dp is not None
        exact = average_lesion_heads if self.params.train.averages_heads else fit_lesion_heads
        fit = fit_noisy_lesion_heads if is_private else exact
        heads = fit(self.training_sites, self.start.lesion_channels)
        if not heads and is_private:
            self.strategy.notes.append(
                "Under this much noise, the training masks are too few to find the lesion. The "
                "lesion features are those of the whole image."
            )
        elif not heads and self.client is None:
            raise DataError(
                "No training image has a mask that marks a lesion, so there is no lesion head to "
                "fit. Name a site's masks, or leave lesion out of model.features. A real site uses "
                "its masks only if as many groups have one as its min_count."
            )
        elif not heads:
            self.strategy.notes.append(
                f"Alone, {self.client} has no mask of a lesion, so its lesion features are those "
                "of the whole image."
            )
        elif not is_private:
            heads |= fit_outline_cut(self.training_sites, heads)
        self.current = replace(self.current, constants=self.current.constants | heads)
        self.kept = Selection(self.current)

    def check_budgets(self, number: int) -> None:
        """Before a round: leave out the sites that cannot pay for it, and stop if too few can."""
        if self.params.privacy.dp and self.stopped_after is None:
            replies = self._within_budget().ask(Task("budget", config={"round": number}))
            spent = (name for name, reply in replies.items() if not reply.report["can_train"])
            self.spent_after |= dict.fromkeys(spent, number - 1)
            if len(self._within_budget().members) < self._fewest:
                self.stopped_after = number - 1

    def train(self, number: int) -> dict[str, Report]:
        """Round 0 is a closed-form starting head."""
        settings = self.params.train
        this = Round(
            number,
            {"kept_round": self.kept.round},
            self.sent_along,
            sum(
                settings.client_weight(member.train_images)
                for member in self.training_sites.members
            ),
            self.validators if self.validators.members else None,
            self.start.features,
            sums_securely(self.params),
        )
        strategy, sites = self.strategy, self._drawn(number)
        if number == 0 or settings.closed_form_only:
            strategy, sites = self.solver, self.training_sites
        start = self.current.in_stage(self.start.untrained[plan_round(self.params, number).levels])
        self.current, reports = strategy.run_round(sites, start, this)
        return reports

    def validate(self, number: int) -> Total:
        """Score the current model and, unless training has stopped, offer it for keeping."""
        total, settings = Total({}, {}), self.params.train
        if self.validators.members:
            config: Report = {"round": self.stopped_after or number}
            shapes = validation_shapes(self.start.classes)
            total = self.validators.sum(Task("validate", self.current.arrays, config, shapes))
        if self.stopped_after is None:
            metrics = validation_metrics(total.arrays) if total.arrays else {}
            self.kept.offer(self.current, number, metrics, settings)
            if number < settings.last_round and self.kept.out_of_patience(number, settings):
                self.stopped_after = number
        return total

    def fine_tune(self) -> None:
        """Each site makes its own model from the kept one."""
        task = Task(
            "fine_tune", self.kept.checkpoint.arrays | self.sent_along, {"round": self.kept.round}
        )
        self.training_sites.ask(task)

    def notes(self) -> list[str]:
        notes = [*self.strategy.notes, *self.solver.notes]
        notes += [
            f"Site '{name}' stopped after round {number}, at its privacy budget."
            for name, number in self.spent_after.items()
        ]
        too_few = len(self._within_budget().members) < self._fewest
        if too_few and self._within_budget().members:
            notes.append("Training stopped there too: a secure sum takes two sites.")
        if self.stopped_after is not None and not too_few:
            settings = self.params.train
            notes.append(
                f"{self.client or 'Training'} stopped after round {self.stopped_after}: validation "
                f"{settings.select_metric} had not improved for {settings.patience} round(s)."
            )
        return notes

    def _within_budget(self) -> Sites:
        return self.training_sites.where(lambda member: member.name not in self.spent_after)

    def _drawn(self, number: int) -> Sites:
        members = self._within_budget().members
        count = self.params.train.clients_drawn(len(self.training_sites.members))
        order = generator(self.params.seed, number, "clients").permutation(len(members))
        return self.training_sites.where({members[index] for index in order[:count]}.__contains__)

    def snapshot(self) -> tuple[Arrays, dict[str, Any]]:
        """All that the next round depends on."""
        groups = {
            "sent_along": self.sent_along,
            "strategy": self.strategy.state,
            "closed_form": self.solver.state,
        }
        kept_is_current = self.kept.checkpoint is self.current
        for part in _PARTS:
            groups[f"current.{part}"] = getattr(self.current, part)
            if not kept_is_current:
                groups[f"kept.{part}"] = getattr(self.kept.checkpoint, part)
        arrays = {k: a for name, group in groups.items() for k, a in prefixed(name, group).items()}
        return arrays, {
            "kept": {key: value for key, value in vars(self.kept).items() if key != "checkpoint"},
            "kept_is_current": kept_is_current,
            "stopped_after": self.stopped_after,
            "spent_after": self.spent_after,
            "notes": [self.strategy.notes, self.solver.notes],
        }

    def restore(self, arrays: Arrays, facts: dict[str, Any]) -> None:
        self.sent_along, self.stopped_after = under("sent_along", arrays), facts["stopped_after"]
        self.spent_after = facts.get("spent_after", {})
        self.strategy.state = under("strategy", arrays)
        self.solver.state = under("closed_form", arrays)
        self.strategy.notes, self.solver.notes = facts["notes"]
        self.current, kept = (
            Checkpoint(*(under(f"{name}.{part}", arrays) for part in _PARTS))
            for name in ("current", "kept")
        )
        self.kept = Selection(self.current if facts["kept_is_current"] else kept, **facts["kept"])
        self.kept.best_rank = (self.kept.best_rank[0], self.kept.best_rank[1])
