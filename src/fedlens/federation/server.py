"""The ServerApp: rounds of training and validation, seen only through messages."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedlens import __version__
from fedlens.errors import FederationError, listed
from fedlens.federation.channel import Channel
from fedlens.federation.model_trainer import ModelTrainer, Start
from fedlens.metrics.validation_counts import validation_metrics
from fedlens.models.checkpoint import Arrays, prefixed, under
from fedlens.params import Params
from fedlens.strategies import create_strategy, sums_securely
from fedlens.strategies.protocol import REMEMBERS, Report, Task

Row = dict[str, float]


class Snapshot(NamedTuple):
    """The coordinator after a round."""

    arrays: Arrays
    facts: dict[str, Any]


def agreement(classes: Sequence[str], frozen_digest: str) -> Report:
    """What the coordinator and every site must have in common."""
    return {"classes": json.dumps(classes), "weights": frozen_digest, "version": __version__}


def connect(grid: Grid, params: Params, agreed: Report) -> Channel:
    channel = Channel.connect(grid, agreed, params.deployment.min_sites)
    if (secure := params.privacy.secure_aggregation) and sums_securely(params):
        from fedlens.federation.secure.channel import SecureChannel

        return SecureChannel.over(channel, secure)
    return channel


@dataclass
class Coordinator:
    params: Params
    classes: Sequence[str]
    start: Start
    on_round: Callable[[Row], None]
    resume_from: Snapshot | None = None
    history: list[Row] = field(default_factory=list)
    trainers: list[ModelTrainer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remembers_from: dict[str, int] = field(default_factory=dict)
    """The round from which a site has kept something. With stages, that need not be the first."""

    def run(self, grid: Grid) -> None:
        self.train(connect(grid, self.params, agreement(self.classes, self.start.frozen_digest)))

    def train(self, channel: Channel) -> None:
        self.notes = channel.notes
        # The first round's time and bytes include the sums before it.
        began, traffic, settings = time.perf_counter(), channel.traffic, self.params.train
        self.trainers = self._create_trainers(channel)
        first = 0 if settings.head_start == "closed_form" and not settings.closed_form_only else 1
        if self.resume_from:
            self.restore(self.resume_from)
            self._require_site_state()
            first, traffic.down, traffic.up = int(self.history[-1]["round"]) + 1, 0, 0
        else:
            for trainer in self.trainers:
                trainer.prepare()
        for number in range(first, settings.last_round + 1):
            for trainer in self.trainers:
                trainer.check_budgets(number)
            if all(trainer.stopped_after is not None for trainer in self.trainers):
                break
            row = {"round": number, **self._run_round(number)}
            row |= {"bytes/down": traffic.down, "bytes/up": traffic.up}
            self.history.append(row | {"seconds": time.perf_counter() - began})
            self.on_round(self.history[-1])
            began, traffic.down, traffic.up = time.perf_counter(), 0, 0
        for trainer in self.trainers if settings.fine_tunes else ():
            trainer.fine_tune()

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot({}, {"history": self.history, "notes": self.notes, "teams": []})
        snapshot.facts["remembers_from"] = dict(self.remembers_from)
        for index, trainer in enumerate(self.trainers):
            arrays, facts = trainer.snapshot()
            snapshot.arrays.update(prefixed(str(index), arrays))
            snapshot.facts["teams"].append(facts)
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        self.history = list(snapshot.facts["history"])
        self.notes[:] = snapshot.facts.get("notes", [])
        for index, trainer in enumerate(self.trainers):
            trainer.restore(under(str(index), snapshot.arrays), snapshot.facts["teams"][index])
        # The first release's checkpoints do not say. SCAFFOLD keeps something from round 1, and
        # a site's own layers exist by the last stage.
        scaffold = self.params.train.strategy == "scaffold"
        all_do = self.start.personal or scaffold
        everyone = [m.name for t in self.trainers for m in t.training_sites.members if all_do]
        assumed = dict.fromkeys(everyone, 1 if scaffold else self.params.train.last_stage_from)
        self.remembers_from = dict(snapshot.facts.get("remembers_from", assumed))

    def _require_site_state(self) -> None:
        """Each site must have paid for the rounds that it trained in, and kept what it needs."""
        for trainer in self.trainers:
            trained: dict[str, list[int]] = {m.name: [] for m in trainer.training_sites.members}
            for row in self.history:
                for name in {key[5:].rpartition("/train/")[0] for key in row} & trained.keys():
                    trained[name].append(int(row["round"]))
            remembered = {
                name: [
                    (max((n for n in trained[name] if first <= n <= up_to), default=0), up_to)
                    for up_to in (int(self.history[-1]["round"]), trainer.kept.round)
                ]
                for name, first in self.remembers_from.items()
                if name in trained
            }
            config: Report = {"trained": json.dumps(trained), "remembered": json.dumps(remembered)}
            trainer.training_sites.ask(Task("resume", config=config))

    def _create_trainers(self, channel: Channel) -> list[ModelTrainer]:
        parts: dict[str | None, Channel] = {None: channel}
        if create_strategy(self.params.train).trains_alone:
            if idle := [member.name for member in channel.members if not member.train_images]:
                raise FederationError(
                    f"{listed(idle)} cannot train alone, having no training images. Add data "
                    "there, or leave the standalone baseline out (evaluate.baselines)."
                )
            parts = {member.name: channel.where(member.__eq__) for member in channel.members}
        return [
            ModelTrainer(client, part, self.params, self.start, self.classes)
            for client, part in parts.items()
        ]

    def _run_round(self, number: int) -> Row:
        by_site: Row = {}
        pooled: Arrays = {}
        loss = images = 0.0
        for trainer in self.trainers:
            reports = trainer.train(number) if trainer.stopped_after is None else {}
            for name, report in reports.items():
                if report.pop(REMEMBERS, 0):
                    self.remembers_from.setdefault(name, number)
            for member in trainer.training_sites.members:
                if "loss" in reports.get(member.name, ()):
                    loss += float(reports[member.name]["loss"]) * member.train_images
                    images += member.train_images
            total = trainer.validate(number)
            by_site |= _by_site("train", reports) | _by_site("val", total.reports)
            pooled |= {key: pooled.get(key, 0) + array for key, array in total.arrays.items()}
        overall = {f"val/{k}": v for k, v in validation_metrics(pooled).items()} if pooled else {}
        if self.params.privacy.dp:
            spent = (value for key, value in by_site.items() if key.endswith("/train/epsilon"))
            before = (row["privacy/epsilon"] for row in self.history[-1:])
            overall["privacy/epsilon"] = max([0.0, *before, *spent])
        return ({"train/loss": loss / images} if images else {}) | overall | by_site


def _by_site(split: str, reports: Mapping[str, Report]) -> Row:
    return {
        f"site/{site}/{split}/{metric}": float(value)
        for site, report in reports.items()
        for metric, value in report.items()
    }


def build_server_app(coordinator_of: Callable[[Context], Coordinator]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        coordinator_of(context).run(grid)

    return app
