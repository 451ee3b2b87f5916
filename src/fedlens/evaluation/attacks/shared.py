"""The fitted arrays in all that a run shares: its files, and each site's replies."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from mlflow.artifacts import download_artifacts
from safetensors.numpy import load_file

from fedlens.data.cohort import Cohort, prepare
from fedlens.evaluation.stored_model import on_this_machine
from fedlens.experiments.plan import RunPlan
from fedlens.experiments.run import SUMS, Run
from fedlens.experiments.simulation import Simulation
from fedlens.experiments.store import store_errors
from fedlens.federation.site import create_site
from fedlens.federation.statistic import STATISTICS, WEIGHT, Handlers, Reply, Report, Size
from fedlens.methods.borrow import SUPPORT
from fedlens.methods.coordinator import Row
from fedlens.methods.gradient.updates import Update
from fedlens.methods.lesion.ridge import MASKS
from fedlens.models.bundle import OWN_FILE
from fedlens.models.checkpoint import LESION_HEAD, Arrays
from fedlens.models.engine import Engine
from fedlens.params import Params, load_params
from fedlens.params.schedule import backbone_trains
from fedlens.progress import quiet
from fedlens.storage.files import reading, signature
from fedlens.storage.locations import file_of, tracking_uri


@dataclass
class SharedArray:
    name: str
    values: np.ndarray
    client: str | None
    """Whose images alone it is made from."""
    siblings: Arrays
    """All that its file holds, or that its task came with."""
    places: list[str] = field(default_factory=list)


def shared_arrays(run: Run) -> list[SharedArray]:
    """List each distinct array once, with all its places. Backbones and constants are left out."""
    by_content: dict[tuple[str | None, bytes], SharedArray] = {}
    for place, client, arrays in _files(run):
        for name, values in arrays.items():
            if is_fitted(name, values):
                key = (client, hashlib.sha256(values.tobytes()).digest())
                one = by_content.setdefault(key, SharedArray(name, values, client, arrays))
                if place not in one.places:
                    one.places.append(place)
    return list(by_content.values())


def is_fitted(name: str, values: np.ndarray) -> bool:
    """Return whether an array may be a statistic of the images' features."""
    is_backbone = "branch." in name and not name.endswith(LESION_HEAD[0])
    return not is_backbone and values.size > 1 and bool(np.ptp(values.astype(float)))


def _files(run: Run) -> Iterator[tuple[str, str | None, Arrays]]:
    yield from _bundle("the model folder", run.model_dir, run)
    if (file := run.folder / SUMS).exists():
        yield "the sums", None, _read(file)
    owners = {f"export-{signature(name)[:8]}": name for name in run.bundle.clients}
    for file in sorted(run.folder.glob("export*/model.onnx")):
        yield "an export", owners.get(file.parent.name), _read_onnx(file)
    if run.model_uri and (folder := file_of(run.model_uri)):
        yield from _bundle("MLflow", folder / "bundle", run)
    elif run.model_uri:
        with tempfile.TemporaryDirectory() as scratch, store_errors():
            copy = download_artifacts(run.model_uri, dst_path=scratch, tracking_uri=tracking_uri())
            yield from _bundle("MLflow", Path(copy, "bundle"), run)


def _bundle(place: str, folder: Path, run: Run) -> Iterator[tuple[str, str | None, Arrays]]:
    owners = {OWN_FILE.format(number): name for number, name in enumerate(run.bundle.clients, 1)}
    for file in sorted(folder.glob("*.safetensors")):
        if not file.name.startswith("frozen-"):
            yield place, owners.get(file.name), _read(file)


def _read(file: Path) -> Arrays:
    with reading(file):
        return load_file(file)


def _read_onnx(file: Path) -> Arrays:
    """Read the head and the limits. The exporter has renamed much of the backbone."""
    import onnx  # It is an extra, which whoever has exported has.

    tensors = onnx.load(file).graph.initializer
    fitted = (one for one in tensors if one.name.startswith(("network.head.", "checks.")))
    return {one.name.removeprefix("network."): onnx.numpy_helper.to_array(one) for one in fitted}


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


def scores_around_a_round(run: Run, client: str, rows: pd.DataFrame) -> list[np.ndarray]:
    """Score rows with the trained model, and again after a site's update to it, halfway through.

    That is what a coordinator can do in each round, unless the sum is secure.
    """
    params = load_params(on_this_machine(run), {"train.strategy": "fedavg"})
    target, engine = run.bundle.target, Engine(params, len(run.bundle.classes))
    network = run.bundle.network(None if run.bundle.shared else client)
    network.freeze(engine.least_frozen_stage)
    before = network.checkpoint().parameters
    with tempfile.TemporaryDirectory() as folder:
        own = run.manifest[run.manifest["client"] == client]
        site = create_site(client, own, target, params, engine, Path(folder))
        sent = Update(model=before, round=params.train.rounds // 2 + 1).answer(site).arrays
        scores = []
        for amount in (0, 1 / float(sent[WEIGHT])):
            site.load({key: values + amount * sent[key] for key, values in before.items()})
            scores.append(engine.scores(rows, target))
    return scores


class _RoundIsOverError(Exception):
    pass


def _stop_after_round_1(row: Row) -> None:
    if row["round"] >= 1:
        raise _RoundIsOverError


class _Recording(Simulation):
    def __init__(self, params: Params, cohort: Cohort) -> None:
        super().__init__(RunPlan(params, cohort))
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
        for key, values in reply.arrays.items() if STATISTICS[task].size is not Size.FEW else ():
            if is_fitted(key, values):
                # A lesion head is sent times the number of masks, and a head times its support.
                times = reply.arrays.get(MASKS, 1) * reply.arrays.get(SUPPORT, 1)
                sent = values / np.where(times, times, 1)
                reply_array = SharedArray(f"{task}: {key}", sent, client, arrays, ["a reply"])
                self.replies.setdefault((client, reply_array.name), reply_array)
        return reply
