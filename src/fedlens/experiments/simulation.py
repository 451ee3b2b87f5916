"""A federation of a cohort's clients in this process. It stores and tracks nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from fedlens.data.cohort import Cohort
from fedlens.data.splits import SPLITS
from fedlens.data.store import image_refs
from fedlens.errors import listed
from fedlens.federation.client import Site, build_client_app
from fedlens.federation.local import PARTITION, LocalGrid, run_in_process
from fedlens.federation.selection import Selection
from fedlens.federation.server import Coordinator, Row, build_server_app
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.strategies import STRATEGIES

Kept = dict[str | None, Selection]


@dataclass(frozen=True)
class Outcome:
    kept: Kept
    history: pd.DataFrame
    predictions: pd.DataFrame
    notes: list[str]


def simulate(
    params: Params, cohort: Cohort, engine: Engine, on_round: Callable[[Row], None] | None = None
) -> Outcome:
    """Train from the engine's present weights, and leave it holding the kept ones."""
    rows: list[Row] = []

    def record(row: Row) -> None:
        rows.append(row)
        if on_round:
            on_round(row)

    sites = _sites(params, cohort, engine)
    coordinator = Coordinator(
        params, cohort.classes, engine.network.checkpoint(), engine.frozen_digest, record
    )
    client_app = build_client_app(lambda context: sites[int(context.node_config[PARTITION])])
    run_in_process(build_server_app(lambda _: coordinator), LocalGrid(client_app, len(sites)))
    kept = coordinator.kept
    return Outcome(kept, pd.DataFrame(rows), _predict(cohort, engine, kept), _notes(params, kept))


def _sites(params: Params, cohort: Cohort, engine: Engine) -> list[Site]:
    manifest, holdings = cohort.manifest[cohort.manifest["split"].isin(SPLITS)], {}
    if STRATEGIES[params.train.strategy].pools_data:
        # The clients still validate, so that all strategies report by the same sites.
        name = "pooled"
        while name in cohort.clients:
            name += "+"
        is_training = manifest["split"] == "train"
        manifest, holdings = manifest[~is_training], {name: manifest[is_training]}
    holdings |= dict(iter(manifest.groupby("client")))
    return [Site(name, rows, cohort.classes, params, engine) for name, rows in holdings.items()]


def _predict(cohort: Cohort, engine: Engine, kept: Kept) -> pd.DataFrame:
    columns = [f"p_{name}" for name in cohort.classes]
    # An external set belongs to no client, so it is scored only by a model that all share.
    scored = ("val", "test", "external") if None in kept else ("val", "test")
    table = cohort.manifest[cohort.manifest["split"].isin(scored)].copy()
    table[columns] = float("nan")
    for client, selection in kept.items():
        engine.network.restore(selection.checkpoint.arrays)
        rows = table if client is None else table[table["client"] == client]
        if len(rows):
            table.loc[rows.index, columns] = engine.probabilities(image_refs(rows))
    return table.reset_index(drop=True)


def _notes(params: Params, kept: Kept) -> list[str]:
    blind = [client or "the federation" for client, selection in kept.items() if selection.blind]
    if not blind:
        return []
    return [
        f"The last round was kept for {listed(blind)}: validation {params.train.select_metric} is "
        "undefined there, for want of validation images or of a second class among them. Raise "
        "data.split.val, or set train.select to last."
    ]
