"""A federation of a cohort's clients in this process. It tracks nothing."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from fedlens.analysis.patients import require_poolable
from fedlens.data.cohort import Cohort
from fedlens.data.splits import SPLITS
from fedlens.experiments.kept_models import KeptModels
from fedlens.experiments.privacy import require_protectable, secure_sum_notes
from fedlens.experiments.rounds import Outcome, Rounds
from fedlens.experiments.workspace import SITES
from fedlens.federation.client import build_client_app
from fedlens.federation.local import PARTITION, LocalGrid, run_in_process
from fedlens.federation.server import Coordinator, Row, build_server_app
from fedlens.federation.sites import create_site, front_of
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.checks import require_known_names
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
