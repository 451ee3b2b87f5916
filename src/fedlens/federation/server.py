"""The ServerApp: rounds of training and validation, seen only through messages."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedlens import __version__
from fedlens.analysis.tally import tally_metrics, tally_shapes
from fedlens.errors import FederationError, listed
from fedlens.federation.channel import Channel
from fedlens.federation.selection import Selection
from fedlens.models.checkpoint import Arrays, Checkpoint
from fedlens.params import Params
from fedlens.strategies import STRATEGIES, Strategy
from fedlens.strategies.protocol import Report, Sites, Task
from fedlens.strategies.standardize import standardize

Row = dict[str, float]


def agreement(classes: Sequence[str], frozen_digest: str) -> Report:
    """What the coordinator and every site must have in common."""
    return {"classes": json.dumps(classes), "weights": frozen_digest, "version": __version__}


@dataclass
class Team:
    """Sites that train one model: all of them, or one alone."""

    client: str | None
    trainers: Sites
    validators: Sites
    strategy: Strategy
    current: Checkpoint
    kept: Selection


@dataclass
class Coordinator:
    params: Params
    classes: Sequence[str]
    start: Checkpoint
    frozen_digest: str
    on_round: Callable[[Row], None]
    kept: dict[str | None, Selection] = field(default_factory=dict)
    """The result: the shared model under None, or each client's own under its name."""

    def run(self, grid: Grid) -> None:
        channel = Channel.connect(grid, agreement(self.classes, self.frozen_digest))
        # The first round's time and bytes include the standardisation before it.
        began, traffic = time.perf_counter(), channel.traffic
        teams = self._form_teams(channel)
        self.kept = {team.client: team.kept for team in teams}
        for number in range(1, self.params.train.rounds + 1):
            row = self._run_round(teams, number)
            spent = {"bytes/down": traffic.down, "bytes/up": traffic.up}
            self.on_round({"round": number, **row, **spent, "seconds": time.perf_counter() - began})
            began, traffic.down, traffic.up = time.perf_counter(), 0, 0

    def _form_teams(self, channel: Channel) -> list[Team]:
        strategy, model = STRATEGIES[self.params.train.strategy], self.params.model
        parts: dict[str | None, Channel] = {None: channel}
        if strategy.trains_alone:
            if idle := [member.name for member in channel.members if not member.train_images]:
                raise FederationError(
                    f"{listed(idle)} cannot train alone, having no training images. Add data "
                    "there, or leave the standalone baseline out (evaluate.baselines)."
                )
            parts = {member.name: channel.where(member.__eq__) for member in channel.members}
        teams = []
        for client, part in parts.items():
            trainers = part.where(lambda member: member.train_images)
            validators = part.where(lambda member: member.val_images)
            start = self.start
            if model.freeze == "full" and model.standardize:
                start = standardize(trainers, start)
            kept = Selection(self.params.train, start)
            teams.append(
                Team(client, trainers, validators, strategy(self.params.train), start, kept)
            )
        return teams

    def _run_round(self, teams: Sequence[Team], number: int) -> Row:
        by_site: Row = {}
        pooled: Arrays = {}
        loss = images = 0.0
        for team in teams:
            team.current, reports = team.strategy.run_round(team.trainers, team.current, number)
            by_site |= _by_site("train", reports)
            for member in team.trainers.members:
                loss += float(reports[member.name]["loss"]) * member.train_images
                images += member.train_images
            validation: Row = {}
            if team.validators.members:
                shapes = tally_shapes(len(self.classes))
                total = team.validators.sum(Task("validate", team.current.arrays, expects=shapes))
                validation = tally_metrics(total.arrays)
                by_site |= _by_site("val", total.reports)
                pooled = {key: pooled.get(key, 0) + array for key, array in total.arrays.items()}
            team.kept.offer(team.current, number, validation)
        overall = {f"val/{k}": v for k, v in tally_metrics(pooled).items()} if pooled else {}
        return {"train/loss": loss / images, **overall, **by_site}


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
