"""Sites that train one model: all of them, or one alone."""

from dataclasses import dataclass, field
from typing import Any

from fedlens.analysis.tally import tally_metrics, tally_shapes
from fedlens.federation.selection import Selection
from fedlens.federation.start import Start
from fedlens.models.checkpoint import HEAD_BIAS, Arrays, Checkpoint, prefixed, under
from fedlens.params import Params
from fedlens.params.schedule import centres_features, plan_round
from fedlens.seeds import generator
from fedlens.strategies import ClosedForm, create_strategy, sums_securely
from fedlens.strategies.base import Round
from fedlens.strategies.protocol import CLASS_COUNTS, Report, Sites, Task, Total
from fedlens.strategies.standardize import centre_privately, standardize

_PARTS = ("parameters", "buffers", "constants")


@dataclass
class Team:
    client: str | None
    sites: Sites
    params: Params
    start: Start
    sent_along: Arrays = field(default_factory=dict)
    stopped_after: int | None = None
    """The last round, where patience or the privacy budget ran out."""
    spent_after: dict[str, int] = field(default_factory=dict)
    """The last round of each site that has reached its privacy budget."""

    def __post_init__(self) -> None:
        self.trainers = self.sites.where(lambda member: member.train_images)
        self.validators = self.sites.where(lambda member: member.val_images)
        self.strategy = create_strategy(self.params.train)
        self.closed_form = ClosedForm(self.params.train.closed_form)
        self.current = next(iter(self.start.untrained.values()))
        self.kept = Selection(self.current)
        self._fewest = 2 if sums_securely(self.params) else 1

    def prepare(self) -> None:
        """The sums that come before any training."""
        if centres_features(self.params):
            centre = centre_privately if self.params.privacy.dp else standardize
            self.current = centre(self.trainers, self.current, self.start.frozen_columns)
            self.kept = Selection(self.current)
        if self.params.train.class_weights == "balanced":
            expects = {CLASS_COUNTS: self.current.parameters[HEAD_BIAS].shape}
            self.sent_along = self.trainers.sum(Task("count_classes", expects=expects)).arrays

    def check_budgets(self, number: int) -> None:
        """Before a round: leave out the sites that cannot pay for it, and stop if too few can."""
        if self.params.privacy.dp and self.stopped_after is None:
            replies = self._solvent().ask(Task("budget", config={"round": number}))
            spent = (name for name, reply in replies.items() if not reply.report["can_train"])
            self.spent_after |= dict.fromkeys(spent, number - 1)
            if len(self._solvent().members) < self._fewest:
                self.stopped_after = number - 1

    def train(self, number: int) -> dict[str, Report]:
        """Round 0 is a closed-form starting head."""
        settings = self.params.train
        this = Round(
            number,
            {"kept_round": self.kept.round},
            self.sent_along,
            sum(settings.client_weight(member.train_images) for member in self.trainers.members),
            self.validators if self.validators.members else None,
        )
        strategy, sites = self.strategy, self._drawn(number)
        if number == 0 or settings.closed_form_only:
            strategy, sites = self.closed_form, self.trainers
        start = self.current.in_stage(self.start.untrained[plan_round(self.params, number).levels])
        self.current, reports = strategy.run_round(sites, start, this)
        return reports

    def validate(self, number: int) -> Total:
        """Score the current model and, unless the team has stopped, offer it for keeping."""
        total, settings = Total({}, {}), self.params.train
        if self.validators.members:
            config: Report = {"round": self.stopped_after or number}
            shapes = tally_shapes(len(self.current.parameters[HEAD_BIAS]))
            total = self.validators.sum(Task("validate", self.current.arrays, config, shapes))
        if self.stopped_after is None:
            metrics = tally_metrics(total.arrays) if total.arrays else {}
            self.kept.offer(self.current, number, metrics, settings)
            if number < settings.last_round and self.kept.out_of_patience(number, settings):
                self.stopped_after = number
        return total

    def notes(self) -> list[str]:
        notes = [*self.strategy.notes, *self.closed_form.notes]
        notes += [
            f"Site '{name}' stopped after round {number}, at its privacy budget."
            for name, number in self.spent_after.items()
        ]
        too_few = len(self._solvent().members) < self._fewest
        if too_few and self._solvent().members:
            notes.append("Training stopped there too: a secure sum takes two sites.")
        if self.stopped_after is not None and not too_few:
            settings = self.params.train
            notes.append(
                f"{self.client or 'Training'} stopped after round {self.stopped_after}: validation "
                f"{settings.select_metric} had not improved for {settings.patience} round(s)."
            )
        return notes

    def _solvent(self) -> Sites:
        return self.trainers.where(lambda member: member.name not in self.spent_after)

    def _drawn(self, number: int) -> Sites:
        members = self._solvent().members
        count = self.params.train.clients_drawn(len(self.trainers.members))
        order = generator(self.params.seed, number, "clients").permutation(len(members))
        return self.trainers.where({members[index] for index in order[:count]}.__contains__)

    def snapshot(self) -> tuple[Arrays, dict[str, Any]]:
        """All that the next round depends on."""
        groups = {
            "sent_along": self.sent_along,
            "strategy": self.strategy.state,
            "closed_form": self.closed_form.state,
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
            "notes": [self.strategy.notes, self.closed_form.notes],
        }

    def restore(self, arrays: Arrays, facts: dict[str, Any]) -> None:
        self.sent_along, self.stopped_after = under("sent_along", arrays), facts["stopped_after"]
        self.spent_after = facts.get("spent_after", {})
        self.strategy.state = under("strategy", arrays)
        self.closed_form.state = under("closed_form", arrays)
        self.strategy.notes, self.closed_form.notes = facts["notes"]
        self.current, kept = (
            Checkpoint(*(under(f"{name}.{part}", arrays) for part in _PARTS))
            for name in ("current", "kept")
        )
        self.kept = Selection(self.current if facts["kept_is_current"] else kept, **facts["kept"])
        self.kept.best_rank = (self.kept.best_rank[0], self.kept.best_rank[1])
