"""The ServerApp and ClientApp that `flwr run` loads, on Flower's own simulation runtime."""

import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from fedlens.data.cohort import prepare
from fedlens.errors import FedlensError
from fedlens.experiments.lifecycle import TrackingOptions, run_and_store
from fedlens.experiments.plan import RunPlan, resolve
from fedlens.experiments.simulation import Simulation
from fedlens.federation.grid import SiteGrid
from fedlens.federation.local import PARTITION, SiteApp
from fedlens.federation.statistic import Handlers
from fedlens.methods.coordinator import Coordinator
from fedlens.params import Params, load_params
from fedlens.progress import quiet

WORKSPACE, OUTCOME = "workspace", "outcome.json"
"""In the command's scratch folder: a link to the run's folder, and how the run has ended."""


class _Streaming(SiteGrid):
    def __init__(self, grid: Grid, nodes: int) -> None:
        self._grid, self._nodes = grid, nodes

    def get_node_ids(self) -> Iterable[int]:
        while len(nodes := list(self._grid.get_node_ids())) < self._nodes:
            time.sleep(0.1)
        return nodes

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        return iter(self._grid.send_and_receive(list(messages), timeout=timeout))


class _OnFlower(Simulation):
    def __init__(self, grid: Grid, scratch: Path, plan: RunPlan) -> None:
        super().__init__(plan)
        self._grid, self._scratch = grid, scratch

    def _exchange(self, coordinator: Coordinator, folder: Path) -> None:
        (self._scratch / WORKSPACE).symlink_to(folder)
        self._train_over(coordinator, _Streaming(self._grid, self.clients))


def _enter(config: Mapping[str, object]) -> Params:
    os.chdir(str(config["project"]))
    return load_params(json.loads(str(config["params"])))


server = ServerApp()


@server.main()
def _main(grid: Grid, context: Context) -> None:
    params, scratch = _enter(context.run_config), Path(str(context.run_config["scratch"]))
    try:
        with quiet(logging.ERROR):
            cohort = prepare(params)
        simulation = _OnFlower(grid, scratch, resolve(params, cohort))
        outcome = {"run": run_and_store(simulation, TrackingOptions()).run_id}
    except FedlensError as error:
        outcome = {"error": str(error)}
    (scratch / OUTCOME).write_text(json.dumps(outcome))


@lru_cache(1)
def _sites(config: tuple[tuple[str, object], ...]) -> list[Handlers]:
    """Open the sites, once in each worker.

    A Ray worker answers for any site, and finds what each remembers on disk.
    """
    params = _enter(settings := dict(config))
    with quiet(logging.ERROR):
        cohort = prepare(params)
    simulation = Simulation(resolve(params, cohort))
    return simulation.open_sites(Path(str(settings["scratch"])) / WORKSPACE)


client = SiteApp(
    lambda context: _sites(tuple(context.run_config.items()))[int(context.node_config[PARTITION])]
)
