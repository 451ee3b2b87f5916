"""Runs a pipeline over the sites, with validation, a history and a snapshot after each round."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from fedlens.errors import FederationError, listed
from fedlens.federation.sites import Sites
from fedlens.federation.statistic import REMEMBERS, Report
from fedlens.methods.base import Federation, Selection, Start, followed
from fedlens.methods.gradient.updates import FineTune
from fedlens.methods.pipeline import Pipeline, Resume
from fedlens.metrics.validation_counts import validation_metrics
from fedlens.models.checkpoint import Arrays, Checkpoint, prefixed, under
from fedlens.params import Params
from fedlens.targets.target import Target

Row = dict[str, float]
_PARTS = ("parameters", "buffers", "constants")


class Snapshot(NamedTuple):
    """The coordinator after a round."""

    arrays: Arrays
    facts: dict[str, Any]


class Team(NamedTuple):
    """What fits one model: all the sites or, in training alone, one."""

    federation: Federation
    pipeline: Pipeline

    def snapshot(self) -> Snapshot:
        federation, (groups, facts) = self.federation, self.pipeline.method.snapshot()
        kept = vars(federation.kept).copy()
        checkpoints = {"current": federation.model, "kept": kept.pop("checkpoint")}
        if kept_is_current := checkpoints["kept"] is federation.model:
            del checkpoints["kept"]
        groups |= {"sent_along": federation.sent_along}
        groups |= {f"{n}.{p}": getattr(one, p) for n, one in checkpoints.items() for p in _PARTS}
        arrays = {k: a for name, group in groups.items() for k, a in prefixed(name, group).items()}
        facts |= {"kept": kept, "kept_is_current": kept_is_current, "notes": [federation.notes]}
        return Snapshot(arrays, facts)

    def restore(self, arrays: Arrays, facts: dict[str, Any]) -> None:
        federation = self.federation
        federation.model, kept = (
            Checkpoint(*(under(f"{name}.{part}", arrays) for part in _PARTS))
            for name in ("current", "kept")
        )
        ranked = facts["kept"] | {"best_rank": tuple(facts["kept"]["best_rank"])}
        federation.kept = Selection(
            federation.model if facts["kept_is_current"] else kept, **ranked
        )
        federation.sent_along = under("sent_along", arrays)
        federation.notes[:] = chain.from_iterable(facts["notes"])
        self.pipeline.method.restore(arrays, facts)


@dataclass
class Coordinator:
    params: Params
    target: Target
    start: Start
    on_round: Callable[[Row], None] = lambda _: None
    resume_from: Snapshot | None = None
    on_last_request: Callable[[Checkpoint], None] = lambda _: None
    """It gets the shared model, if that is known before the last request of a run."""
    history: list[Row] = field(default_factory=list)
    teams: list[Team] = field(default_factory=list)
    remembers_from: dict[str, int] = field(default_factory=dict)
    """The round from which a site has kept something. With stages, that need not be the first."""

    def train(self, sites: Sites) -> None:
        # The first round's time and bytes include the sums before it.
        began, traffic, self.notes = time.perf_counter(), sites.traffic, sites.notes
        self.teams = self._form_teams(sites)
        rounds = self.teams[0].pipeline.method.rounds
        if self.resume_from:
            self.restore(self.resume_from)
            self._require_site_state()
            rounds = range(int(self.history[-1]["round"]) + 1, rounds.stop)
            traffic.down = traffic.up = 0
        else:
            self._prepare()
        for number in rounds:
            if not (active := self._unfinished(number)):
                break
            row = {"round": number, **self._run_round(number, active)}
            row |= {"bytes/down": traffic.down, "bytes/up": traffic.up}
            self.history.append(row | {"seconds": time.perf_counter() - began})
            self.on_round(self.history[-1])
            began, traffic.down, traffic.up = time.perf_counter(), 0, 0
        for federation, _ in self.teams if self.params.train.fine_tunes else ():
            model = federation.kept.checkpoint.arrays | federation.sent_along
            federation.sites.ask(FineTune(model=model, round=federation.kept.round))

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot({}, {"history": self.history, "notes": self.notes, "teams": []})
        snapshot.facts["remembers_from"] = dict(self.remembers_from)
        for index, team in enumerate(self.teams):
            arrays, facts = team.snapshot()
            snapshot.arrays.update(prefixed(str(index), arrays))
            snapshot.facts["teams"].append(facts)
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        self.history = list(snapshot.facts["history"])
        self.notes[:] = snapshot.facts["notes"]
        for index, team in enumerate(self.teams):
            team.restore(under(str(index), snapshot.arrays), snapshot.facts["teams"][index])
        self.remembers_from = dict(snapshot.facts["remembers_from"])

    def _form_teams(self, sites: Sites) -> list[Team]:
        parts: dict[str | None, Sites] = {None: sites}
        if Pipeline.of(self.params).method.trains_alone:
            if idle := [member.name for member in sites.members if not member.train_images]:
                raise FederationError(
                    f"{listed(idle)} cannot train alone, having no training images. Add data "
                    "there, or take standalone out of evaluate.baselines."
                )
            parts = {member.name: sites.where(member.__eq__) for member in sites.members}
        return [
            Team(Federation(part, self.target, self.start, owner), Pipeline.of(self.params))
            for owner, part in parts.items()
        ]

    def _prepare(self) -> None:
        for federation, pipeline in self.teams:
            federation.on_last_request = self.on_last_request
            pipeline.method.announce(federation)
            for step in pipeline.preparation:
                federation.model = step.fit(federation)
            federation.kept = Selection(federation.model)

    def _require_site_state(self) -> None:
        """Check that each site has paid for the rounds that it trained in, and kept its part."""
        for federation, _ in self.teams:
            trained: dict[str, list[int]] = {m.name: [] for m in federation.sites.members}
            for row in self.history:
                for name in {key[5:].rpartition("/train/")[0] for key in row} & trained.keys():
                    trained[name].append(int(row["round"]))
            remembered = {
                name: [
                    (max((n for n in trained[name] if first <= n <= up_to), default=0), up_to)
                    for up_to in (int(self.history[-1]["round"]), federation.kept.round)
                ]
                for name, first in self.remembers_from.items()
                if name in trained
            }
            federation.sites.ask(Resume(trained=trained, remembered=remembered))

    def _unfinished(self, number: int) -> set[Federation]:
        for federation, _ in self.teams:
            federation.round, federation.reports = number, {}
        return {one for one, pipeline in self.teams if not pipeline.method.is_finished(one)}

    def _run_round(self, number: int, active: set[Federation]) -> Row:
        by_site: Row = {}
        pooled: Arrays = {}
        loss = images = 0.0
        for federation, pipeline in self.teams:
            if federation in active:
                federation.model = _checked(pipeline.method.fit(federation))
            reports = federation.reports
            for name, report in reports.items():
                if report.pop(REMEMBERS, 0):
                    self.remembers_from.setdefault(name, number)
            for member in federation.sites.members:
                if "loss" in reports.get(member.name, ()):
                    loss += float(reports[member.name]["loss"]) * member.train_images
                    images += member.train_images
            total = pipeline.method.validate(federation)
            by_site |= _by_site("train", reports) | _by_site("val", total.reports)
            pooled |= {key: pooled.get(key, 0) + array for key, array in total.arrays.items()}
        overall: Row = {}
        if pooled:
            metrics = validation_metrics(pooled, self.target, self.params.evaluate)
            overall = {
                f"val/{k}": v for k, v in followed(metrics, self.target, self.params).items()
            }
        if self.params.privacy.dp:
            spent = (value for key, value in by_site.items() if key.endswith("/train/epsilon"))
            before = (row["privacy/epsilon"] for row in self.history[-1:])
            overall["privacy/epsilon"] = max([0.0, *before, *spent])
        return ({"train/loss": loss / images} if images else {}) | overall | by_site


def _checked(fitted: object) -> Checkpoint:
    if not isinstance(fitted, Checkpoint):
        raise FederationError("A method's `fit` must return federation.with_head(head).")
    return fitted


def _by_site(split: str, reports: Mapping[str, Report]) -> Row:
    return {
        f"site/{site}/{split}/{metric}": float(value)
        for site, report in reports.items()
        for metric, value in report.items()
    }
