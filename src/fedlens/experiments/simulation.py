"""A federation of a cohort's clients in this process. It tracks nothing."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedlens.analysis.patients import require_poolable
from fedlens.data.cohort import Cohort
from fedlens.data.splits import SPLITS
from fedlens.errors import listed
from fedlens.experiments.kept_models import KeptModels
from fedlens.experiments.privacy import Accounts, require_protectable, secure_sum_notes
from fedlens.experiments.workspace import CHECKPOINT, SITES
from fedlens.federation.client import build_client_app
from fedlens.federation.local import PARTITION, LocalGrid, run_in_process
from fedlens.federation.selection import Selection
from fedlens.federation.server import Coordinator, Row, Snapshot, build_server_app
from fedlens.federation.sites import create_site, front_of
from fedlens.federation.start import Start
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.checks import require_known_names
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.strategies import create_strategy


@dataclass(frozen=True)
class Outcome:
    kept: Mapping[str | None, Selection]
    """The shared model under None, or each client's own under its name."""
    history: pd.DataFrame
    predictions: pd.DataFrame
    notes: list[str]
    chosen: dict[str, float]
    """The closed-form head's settings, as metrics."""
    accounts: Accounts | None


class Simulation:
    def __init__(self, params: Params, cohort: Cohort, engine: Engine) -> None:
        """It refuses what cannot run, before anything is stored."""
        require_known_names(
            params.train, cohort.classes, [*cohort.clients, *filter(None, [params.data.hold_out])]
        )
        self.params, self.cohort, self.engine = params, cohort, engine
        self.start = Start.of(params, engine)
        self._holdings = self._deal()
        require_protectable(params, self._holdings)
        if params.evaluate.unit == "patient":
            held_out = cohort.manifest.query("split in ('val', 'test', 'external')")
            require_poolable(held_out, cohort.positive, params.evaluate.pooling)

    def run(self, folder: Path, on_round: Callable[[Row], None], checkpoints: bool) -> Outcome:
        """Train, or go on from the checkpoint in `folder`. `on_round` gets earlier rounds too."""
        file = folder / CHECKPOINT

        def record(row: Row) -> None:
            if checkpoints:
                write_arrays(file, *self._coordinator.snapshot())
            on_round(row)

        # Numbered, since a client's name need not be a valid file name.
        folders = {name: folder / SITES / str(index) for index, name in enumerate(self._holdings)}
        common = (self.cohort.classes, self.params, self.engine)
        self._checkpoint = file
        self._sites = {
            name: create_site(name, rows, *common, folders[name])
            for name, rows in self._holdings.items()
        }
        saved = Snapshot(*read_arrays(file)) if file.exists() else None
        for row in saved.facts["history"] if saved else ():
            on_round(row)
        self._coordinator = Coordinator(self.params, self.cohort.classes, self.start, record, saved)
        sites = [front_of(site, self.params, folders[name]) for name, site in self._sites.items()]
        client_app = build_client_app(lambda context: sites[int(context.node_config[PARTITION])])
        server_app = build_server_app(lambda _: self._coordinator)
        run_in_process(server_app, LocalGrid(client_app, len(sites)))
        history = pd.DataFrame(self._coordinator.history)
        models = self.models
        notes = [*(models.accounts.notes if models.accounts else ()), *self._notes()]
        return Outcome(
            models.kept, history, models.predictions(), notes, self._chosen(), models.accounts
        )

    def roll_back(self) -> int | None:
        """After a failure: return to the last checkpoint, if there is one, and give its round."""
        if not (self._checkpoint.exists() and self._coordinator.teams):
            return None
        self._coordinator.restore(Snapshot(*read_arrays(self._checkpoint)))
        return int(self._coordinator.history[-1]["round"])

    @property
    def models(self) -> KeptModels:
        kept = {team.client: team.kept for team in self._coordinator.teams}
        return KeptModels(self.params, self.cohort, self.engine, self.start, self._sites, kept)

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

    def _chosen(self) -> dict[str, float]:
        chosen: dict[str, float] = {}
        for team in self._coordinator.teams:
            owner = "" if team.client is None else f"site/{team.client}/"
            chosen |= {
                f"{owner}closed_form/{k}": float(v) for k, v in team.closed_form.state.items()
            }
        return chosen

    def _notes(self) -> list[str]:
        teams, train, augment = self._coordinator.teams, self.params.train, self.params.data.augment
        notes = [*self.start.notes, *(note for team in teams for note in team.notes())]
        notes += [*secure_sum_notes(self.params, self._holdings), *self._coordinator.notes]
        if self.params.evaluate.unit == "patient":
            notes.append(
                f"The kept model's metrics count patients, by the {self.params.evaluate.pooling} "
                "of their images. The rounds' metrics count images."
            )
        if augment.continuous and augment.views != "fresh" and not train.closed_form_only:
            notes.append(
                f"The augmentation is approximated by {augment.views} fixed views of each image. "
                "data.augment.views=fresh draws a new one at every step."
            )
        if self.start.personal and (self.cohort.manifest["split"] == "external").any():
            notes.append(
                "The external set is scored with the BatchNorm statistics that the backbone came "
                "with, since each client keeps its own."
                if self.start.shared
                else "The external set is not scored: each client has layers of its own."
            )
        blind = [team.client or "the federation" for team in teams if team.kept.blind]
        if blind and (train.select == "best" or train.patience) and not train.closed_form_only:
            notes.append(
                f"The last round was kept for {listed(blind)}: validation {train.select_metric} is "
                "undefined there, for want of validation images or of a second class among them. "
                "Raise data.split.val, or set train.select to last."
            )
        return list(dict.fromkeys(notes))


def simulate(
    params: Params, cohort: Cohort, engine: Engine, on_round: Callable[[Row], None] = lambda _: None
) -> Outcome:
    """A run that leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        return Simulation(params, cohort, engine).run(Path(folder), on_round, checkpoints=False)
