"""What each client of a simulated run would send, as far as it is wide enough to attack."""

import logging
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedlens.data.cohort import Cohort, prepare
from fedlens.evaluation.shared_arrays import SharedArray, is_fitted
from fedlens.evaluation.stored_model import on_this_machine
from fedlens.experiments.run import Run
from fedlens.experiments.simulation import Simulation
from fedlens.federation.server import Row
from fedlens.federation.tasks import TASKS, Size
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.params.schedule import backbone_trains
from fedlens.progress import quiet
from fedlens.strategies.lesion import MASKS
from fedlens.strategies.protocol import Handlers, Reply, Report


def shared_replies(run: Run) -> list[SharedArray]:
    """Repeat the run's first round without secure aggregation, and keep each kind of reply.

    The attacks need fixed features, so there is none for a backbone that trains.
    """
    if run.adapted_from or not run.params.train.federates or backbone_trains(run.params):
        return []
    with quiet(logging.ERROR), tempfile.TemporaryDirectory() as folder, suppress(_RoundIsOverError):
        params = load_params(on_this_machine(run), {"privacy.secure_aggregation": None})
        cohort = replace(prepare(params), manifest=run.manifest)
        recording = _Recording(params, cohort)
        recording.run(Path(folder), _stop_after_round_1, checkpoints=False)
    return list(recording.replies.values())


class _RoundIsOverError(Exception):
    pass


def _stop_after_round_1(row: Row) -> None:
    if row["round"] >= 1:
        raise _RoundIsOverError


class _Recording(Simulation):
    def __init__(self, params: Params, cohort: Cohort) -> None:
        super().__init__(params, cohort, Engine(params, len(cohort.classes)))
        self.replies: dict[tuple[str, str], SharedArray] = {}

    def open_sites(self, folder: Path) -> list[Handlers]:
        return [
            {task: partial(self._answer, client, handlers, task) for task in handlers}
            for handlers, client in zip(super().open_sites(folder), self._holdings, strict=True)
        ]

    def _answer(
        self, client: str, handlers: Handlers, task: str, arrays: Arrays, config: Report
    ) -> Reply:
        reply = handlers[task](arrays, config)
        for key, values in reply.arrays.items() if TASKS[task].size is not Size.FEW else ():
            if is_fitted(key, values):
                # A lesion head is sent times the number of masks.
                sent = values / reply.arrays.get(MASKS, 1)
                found = SharedArray(f"{task}: {key}", sent, client, arrays, ["a reply"])
                self.replies.setdefault((client, found.name), found)
        return reply
