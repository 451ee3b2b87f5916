"""A federation of a cohort's clients in this process. It tracks nothing."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.images.store import image_refs
from fedlens.data.splits import SPLITS
from fedlens.experiments.rounds import Outcome, Rounds
from fedlens.experiments.simulation import KeptModels
from fedlens.experiments.workspace import SITES
from fedlens.federation.client import Site, build_client_app
from fedlens.federation.local import PARTITION, LocalGrid, run_in_process
from fedlens.federation.model_trainer import Selection, Start
from fedlens.federation.server import Coordinator, Row, build_server_app
from fedlens.federation.sites import create_site, front_of
from fedlens.metrics.patients import require_poolable
from fedlens.models.bundle import Bundle
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.checks import require_known_names
from fedlens.params.schedule import plan_round
from fedlens.privacy.accounts import Accounts, require_protectable, secure_sum_notes
from fedlens.strategies import create_strategy


class Simulation(Rounds):
    def __init__(self, params: Params, cohort: Cohort, engine: Engine) -> None:
        """It refuses what cannot run, before anything is stored."""
        require_known_names(
            params.train, cohort.classes, [*cohort.clients, *filter(None, [params.data.hold_out])]
        )
        super().__init__(params, cohort.classes, engine)
        self.cohort = cohort
        self._holdings = self._deal()
        require_protectable(params, self._holdings)
        if params.evaluate.unit == "patient":
            held_out = cohort.manifest.query("split in ('val', 'test', 'external')")
            require_poolable(held_out, cohort.positive, params.evaluate.pooling)

    @property
    def clients(self) -> int:
        return len(self._holdings)

    def open_sites(self, folder: Path) -> list[object]:
        """What answers for each client. All that they remember is on disk, in this folder."""
        # Numbered, since a client's name need not be a valid file name.
        folders = {name: folder / SITES / str(index) for index, name in enumerate(self._holdings)}
        common = (self.cohort.classes, self.params, self.engine)
        self._sites = {
            name: create_site(name, rows, *common, folders[name])
            for name, rows in self._holdings.items()
        }
        return [front_of(site, self.params, folders[name]) for name, site in self._sites.items()]

    def _exchange(self, coordinator: Coordinator, folder: Path) -> None:
        app = build_client_app(lambda context: self._fronts[int(context.node_config[PARTITION])])
        run_in_process(build_server_app(lambda _: coordinator), LocalGrid(app, self.clients))

    def _federate(self, coordinator: Coordinator, folder: Path) -> Outcome:
        self._fronts: list[object] = self.open_sites(folder)
        self._exchange(coordinator, folder)
        models = self.models
        validators = [n for n, rows in self._holdings.items() if (rows["split"] == "val").any()]
        return self._outcome(
            models.predictions(),
            models.accounts,
            secure_sum_notes(self.params, validators),
            external=(self.cohort.manifest["split"] == "external").any(),
        )

    def save_model(self, folder: Path) -> None:
        self.models.save(folder)

    @property
    def models(self) -> KeptModels:
        return KeptModels(self.params, self.cohort, self.engine, self.start, self._sites, self.kept)

    def _deal(self) -> dict[str, pd.DataFrame]:
        cohort, holdings = self.cohort, {}
        manifest = cohort.manifest[cohort.manifest["split"].isin(SPLITS)]
        if create_strategy(self.params.train).pools_data:
            # The clients still validate, so that all strategies report by the same sites.
            name = "pooled"
            while name in cohort.clients:
                name += "+"
            is_training = manifest["split"] == "train"
            manifest, holdings = manifest[~is_training], {name: manifest[is_training]}
        return holdings | dict(iter(manifest.groupby("client")))


def simulate(
    params: Params, cohort: Cohort, engine: Engine, on_round: Callable[[Row], None] = lambda _: None
) -> Outcome:
    """A run that leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        return Simulation(params, cohort, engine).run(Path(folder), on_round, checkpoints=False)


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
        if (dp := self.params.privacy.dp) is None:
            return None
        from fedlens.federation.private_site import PrivateSite

        sites = self.sites.items()
        paid = {n: s for n, s in sites if isinstance(s, PrivateSite) and s.ledger.entries}
        accounts = {name: dict(site.account()) for name, site in paid.items()}
        return Accounts(dp, accounts, {name: site.ledger.entries for name, site in paid.items()})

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
