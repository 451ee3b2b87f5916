"""The simulation's rounds, over real sites."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedlens.deploy.coordinator.admission import require_scorable, roster_notes
from fedlens.evaluation.evidence import Roster
from fedlens.experiments.rounds import Outcome, Rounds
from fedlens.federation.channel import Channel
from fedlens.federation.server import Coordinator
from fedlens.models.bundle import Bundle
from fedlens.params.schedule import plan_round
from fedlens.privacy.accounts import Accounts, secure_sum_notes
from fedlens.privacy.secure_sum.primitives import sites_needed
from fedlens.strategies import sums_securely
from fedlens.strategies.protocol import Reply, Report, Task


class DeployedRounds(Rounds):
    def meet(self, channel: Channel, roster: Roster, positive: str | None) -> None:
        if (secure := self.params.privacy.secure_aggregation) and channel.max_missing is None:
            sites = len(channel.members)  # What a sum can do without, so can the tasks around it.
            channel = replace(channel, max_missing=sites - sites_needed(secure.threshold, sites))
        self._channel, self._positive, self.roster = channel, positive, roster
        self._trainers = channel.where(lambda member: member.train_images)
        self._accounts: Accounts | None = None

    def _federate(self, coordinator: Coordinator, folder: Path) -> Outcome:
        # A site refuses here if the whole run would pass its ceiling.
        planned = self._trainers.ask(Task("account")) if self.params.privacy.dp else {}
        self._settle(planned, {})
        coordinator.train(self._channel)
        self._settle(planned, self._trainers.ask(Task("account")) if planned else {})

        kept = self.kept[None]
        config: Report = {"round": kept.round, "privacy": json.dumps(self._guarantee)}
        served = self._channel.where(lambda m: self.start.shared or m.train_images)
        scored = served.ask(Task("keep_model", kept.checkpoint.arrays, config))
        notes = [*roster_notes(self.roster, sums_securely(self.params))]
        notes += secure_sum_notes(self.params, self.roster.holding("val"))
        external = bool(self.roster.holding("external"))
        self.roster = self.roster.scored_at(scored)
        require_scorable(self.roster, self.params, self._positive)
        return self._outcome(pd.DataFrame(), self._accounts, notes, external)

    def _settle(self, planned: Mapping[str, Reply], final: Mapping[str, Reply]) -> None:
        """A site that cannot say what it has spent counts with all that it planned to."""
        if not (dp := self.params.privacy.dp):
            return
        self._accounts = Accounts(dp, {}, {})
        for name, reply in {**planned, **final}.items():
            account = dict(reply.report)
            entries, whole_run = json.loads(str(account.pop("entries"))), account.pop("planned")
            if entries or name not in final:
                self._accounts.ledgers[name] = entries
                unknown = {} if name in final else {"epsilon": whole_run}
                self._accounts.by_site[name] = account | unknown

    @property
    def _guarantee(self) -> object:
        return self._accounts and self._accounts.guarantee

    def save_model(self, folder: Path) -> None:
        kept, network, sites = self.kept[None], self.engine.network, self.roster.sites.values()
        self.engine.load(kept.checkpoint.arrays, plan_round(self.params, kept.round).levels)
        Bundle(
            folder=folder,
            classes=tuple(self.classes),
            positive=self._positive,
            image=self.params.data.image,
            backbones=network.blueprints,
            synthetic=any(facts.synthetic for facts in sites),
            cropped=any(facts.cropped for facts in sites),
            shared=self.start.shared,
            privacy=self._accounts.guarantee if self._accounts else None,
        ).save(network, lambda _: {})
