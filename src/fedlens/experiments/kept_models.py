"""The models that a simulation ends with: a shared one, one for each client, or both."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.store import image_refs
from fedlens.experiments.privacy import Accounts
from fedlens.federation.client import Site
from fedlens.federation.selection import Selection
from fedlens.federation.start import Start
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.schedule import plan_round


@dataclass(frozen=True)
class KeptModels:
    params: Params
    cohort: Cohort
    engine: Engine
    start: Start
    sites: Mapping[str, Site]
    kept: Mapping[str | None, Selection]

    @property
    def clients(self) -> tuple[str, ...]:
        """Those with a model of their own."""
        if None not in self.kept:
            return tuple(filter(None, self.kept))
        return tuple(self.sites) if self.start.personal else ()

    @cached_property
    def accounts(self) -> Accounts | None:
        return Accounts.of(self.params, self.sites)

    def predictions(self) -> pd.DataFrame:
        manifest = self.cohort.manifest
        # An external set belongs to no client, so it is scored only by a model that all share.
        scored = ("val", "test", "external") if self.start.shared else ("val", "test")
        table = manifest[manifest["split"].isin(scored)].copy()
        columns = [f"p_{name}" for name in self.cohort.classes]
        table[columns] = float("nan")
        has_own = table["client"].isin(self.clients) & (table["split"] != "external")
        for client, rows in [*table[has_own].groupby("client"), (None, table[~has_own])]:
            if len(rows):
                self._load(client)
                table.loc[rows.index, columns] = self.engine.probabilities(image_refs(rows))
        return table.reset_index(drop=True)

    def save(self, folder: Path) -> None:
        cohort, network = self.cohort, self.engine.network
        self._load(None)
        Bundle(
            folder=folder,
            classes=cohort.classes,
            positive=cohort.positive,
            image=self.params.data.image,
            backbones=network.blueprints,
            synthetic=cohort.synthetic,
            cropped=bool(cohort.manifest["crop"].notna().any()),
            clients=self.clients,
            shared=self.start.shared,
            privacy=self.accounts.guarantee if self.accounts else None,
        ).save(network, self._own)

    def _own(self, client: str) -> Arrays:
        """What a client's model has in place of the shared one's."""
        if alone := self.kept.get(client):
            return alone.checkpoint.arrays | self.sites[client].own_layers(alone.round)
        return self.sites[client].own_layers(self.kept[None].round)

    def _load(self, client: str | None) -> None:
        arrays = self.kept[None].checkpoint.arrays if None in self.kept else {}
        selection = self.kept.get(client) or self.kept.get(None)
        levels = plan_round(self.params, selection.round if selection else 1).levels
        self.engine.load(arrays if client is None else arrays | self._own(client), levels)
