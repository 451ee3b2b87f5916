"""The simulation's rounds, over real sites."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedlens.deploy.coordinator.admission import require_scorable, require_workable, roster_notes
from fedlens.deploy.coordinator.evidence import (
    calibrate_at_sites,
    gather_evidence,
    served_figures,
    store_served,
)
from fedlens.deploy.coordinator.retrying_grid import RetryingGrid
from fedlens.deploy.coordinator.scoring import SiteScores
from fedlens.deploy.site.own_models import KeepModel
from fedlens.deploy.site.plan import Account
from fedlens.deploy.wire import run_header
from fedlens.experiments.evidence import Evidence, Roster, SiteFacts
from fedlens.experiments.rounds import Outcome, Rounds
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import Tracker
from fedlens.experiments.workspace import key_for
from fedlens.federation.channel import Channel, agreement, connect
from fedlens.federation.secure.primitives import sites_needed
from fedlens.federation.statistic import Reply
from fedlens.methods.coordinator import Coordinator
from fedlens.models.bundle import Bundle, Provenance
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.privacy.accounts import Accounts, secure_sum_notes
from fedlens.storage.files import signature
from fedlens.targets.kinds import target_of


class DeployedRounds(Rounds):
    deployed = True

    def __init__(
        self,
        grid: RetryingGrid,
        params: Params,
        sites: dict[str, SiteFacts],
        classes: tuple[str, ...],
        positive: str | None,
    ) -> None:
        """Refuse what cannot run. `sites` are the answers to the survey."""
        target = target_of(params.data.target, classes, positive, params.data.encoding)
        super().__init__(params, target, Engine(params, len(classes)))
        self._grid, self._positive, start = grid, positive, self.start
        self._accounts: Accounts | None = None
        self._scores: SiteScores | None = None
        self.fingerprint = signature([(facts.name, facts.fingerprint) for facts in sites.values()])
        self.roster = Roster(
            sites=sites,
            frozen_digest=start.frozen_digest,
            personal=start.personal,
            shared=start.shared,
            scores_shared=start.personal and start.shared,
        )
        require_workable(self.roster, params, positive)

    @property
    def provenance(self) -> Provenance:
        sites = self.roster.sites.values()
        return Provenance(
            classes=tuple(self.classes),
            positive=self._positive,
            synthetic=any(facts.synthetic for facts in sites),
            cropped=any(facts.cropped for facts in sites),
            privacy=self._accounts.guarantee if self._accounts else None,
            has_cases=any(facts.has_cases for facts in sites),
        )

    @property
    def may_store_sums(self) -> bool:
        return all(self.roster.sites[name].later_sites for name in self.roster.holding("train"))

    def images_to_run(self) -> int:
        """Count them at the largest site, since the sites work at the same time."""
        return max(sum(facts.images.values()) for facts in self.roster.sites.values())

    def workspace_key(self, tags: Mapping[str, str]) -> str:
        key = key_for(self.params, [self.fingerprint, self.classes])
        return signature(key, self.params.tracking.model_dump())

    def begin(self, run_id: str) -> None:
        super().begin(run_id)
        channel = meet(self._grid, self.params, run_id, self.provenance, self.roster)
        if (secure := self.params.privacy.secure_aggregation) and channel.max_missing is None:
            sites = len(channel.members)  # What a sum can do without, so can the tasks around it.
            channel = replace(channel, max_missing=sites - sites_needed(secure.threshold, sites))
        self._channel, self._trainers = channel, channel.where(lambda member: member.train_images)

    def scores(self) -> SiteScores:
        if self._scores is None:
            self._scores = SiteScores(self._channel, self.roster, self.target, self.params.evaluate)
        return self._scores

    def store_held_out(
        self, run: Run, other_folds: Sequence[Run]
    ) -> tuple[dict[str, float], list[str]]:
        fit = calibrate_at_sites(run, self.scores())[0]
        store_served(run, self.scores(), fit)
        return served_figures(self.scores(), fit)

    def after_storing(self, run: Run, tracker: Tracker) -> None:
        self.roster = Evidence.read(run.folder).roster  # Another process may have stored it.
        gather_evidence(run, self.scores(), tracker)

    def _federate(self, coordinator: Coordinator, folder: Path) -> Outcome:
        # A site refuses here if the whole run would pass its ceiling.
        planned = self._trainers.ask(Account()) if self.params.privacy.dp else {}
        self._settle(planned, {})
        coordinator.train(self._channel)
        self._settle(planned, self._trainers.ask(Account()) if planned else {})

        kept = self.kept[None]
        request = KeepModel(
            model=kept.checkpoint.arrays,
            round=kept.round,
            provenance=json.dumps(self.provenance),
            personal=self.start.personal,
            shared=self.start.shared,
        )
        served = self._channel.where(lambda m: self.start.shared or m.train_images)
        scored = served.ask(request)
        notes = [*roster_notes(self.roster, self.params.sums_securely)]
        notes += secure_sum_notes(self.params, self.roster.holding("val"))
        if self._for_later_sites and not self.may_store_sums:
            notes.append(
                "The sum of the sites' heads is not stored, since a site's policy.later_sites is "
                "false. fedlens.adapt then borrows from the shared model alone."
            )
        external = bool(self.roster.holding("external"))
        left_out = {n: tuple(json.loads(str(one.report["left_out"]))) for n, one in scored.items()}
        self.roster = self.roster.scored_at(scored).with_left_out(left_out)
        require_scorable(self.roster, self.params, self._positive)
        return self._outcome(self._accounts, notes, external)

    def _settle(self, planned: Mapping[str, Reply], final: Mapping[str, Reply]) -> None:
        """Record what each site has spent.

        A site that cannot say what it has spent counts with all that it planned to.
        """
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


def meet(
    grid: RetryingGrid, params: Params, run_id: str, about: Provenance | Bundle, roster: Roster
) -> Channel:
    """Connect to the sites. From here on, every message says which run it belongs to."""
    grid.header |= run_header(run_id, about.classes, about.positive)
    return connect(grid, params, agreement(about.classes, roster.frozen_digest))
