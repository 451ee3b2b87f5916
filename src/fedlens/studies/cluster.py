"""A Ray cluster that is up already, whose nodes share the project's folder. None is started."""

import logging
import os
import re
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedlens import __version__
from fedlens.errors import FedlensError, ParamsError, StorageError, first_line
from fedlens.params import Params
from fedlens.storage.files import writing
from fedlens.storage.locations import runs_folder, sqlite_file
from fedlens.studies.jobs import require_importable


class WorkerLost(Exception):
    """Its process or its node died, twice."""


@dataclass(frozen=True)
class Cluster:
    places: int
    """Runs at a time."""
    cpus: int
    gpus: int

    def map(self, work: Callable[..., Any], calls: Sequence[tuple]) -> Iterator[tuple[int, Any]]:
        """Yield each call's index and its result, or a `WorkerLost`, as they end."""
        import ray

        remote = _remote(num_cpus=self.cpus, num_gpus=self.gpus, scheduling_strategy="SPREAD")
        setting = (Path.cwd(), _variables(), self.cpus)
        waiting = {remote(setting, work, *call): index for index, call in enumerate(calls)}
        try:
            while waiting:
                [ended], _ = ray.wait(list(waiting))
                index = waiting.pop(ended)
                try:
                    result = ray.get(ended)
                except ray.exceptions.RayTaskError:
                    raise
                except ray.exceptions.RayError as error:
                    result = WorkerLost(f"{first_line(error)} If memory ran out, lower JOBS.")
                if isinstance(result, FedlensError):
                    raise result
                yield index, result
        finally:
            for call in waiting:
                ray.cancel(call, force=True)


@contextmanager
def connect(address: str, jobs: int, runs: Sequence[Params]) -> Iterator[Cluster]:
    """Connect to a Ray cluster.

    `jobs` runs share each node's cores. Where there are GPUs, each run takes one instead.
    """
    require_importable(runs)
    _require_reachable(address)
    try:
        import ray
    except ImportError:
        raise ParamsError("A cluster needs Ray. Run `pip install 'fedlens[cluster]'`.") from None
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            _join(address)
        nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        _require_same_project(nodes)
        yield _shares(nodes, jobs, runs[0].runtime.device != "cpu")
    finally:
        if is_ours:
            ray.shutdown()


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ParamsError(
            f"Cannot join the Ray cluster at {address}: {first_line(error, 300)} Work on one of "
            "its nodes, with the same Ray and Python."
        ) from error


def _require_reachable(address: str) -> None:
    # Ray would take an address such as `local` as an order to start a cluster.
    if not (match := re.fullmatch(r"([\w.-]+):(\d{1,5})", address)):
        raise ParamsError(f"CLUSTER cannot be '{address}'. Give the head node, as in head:6379.")
    if sqlite_file():
        raise ParamsError(
            "The nodes of a cluster cannot share an SQLite file. Start an MLflow server that all "
            "of them reach, and name it in MLFLOW_TRACKING_URI."
        )
    try:
        socket.create_connection((match[1], int(match[2])), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise ParamsError(
            f"No Ray cluster answers at {address} ({error}). Start it, or correct CLUSTER."
        ) from error


def _shares(nodes: list[dict[str, Any]], jobs: int, wants_gpus: bool) -> Cluster:
    sizes = [(int(n["Resources"]["CPU"]), int(n["Resources"].get("GPU", 0))) for n in nodes]
    if wants_gpus and (with_gpus := [size for size in sizes if size[1]]):
        cpus = max(1, min(cores // gpus for cores, gpus in with_gpus))
        return Cluster(sum(gpus for _, gpus in with_gpus), cpus, gpus=1)
    cpus = max(1, min(cores for cores, _ in sizes) // jobs)
    return Cluster(sum(cores // cpus for cores, _ in sizes), cpus, gpus=0)


def _require_same_project(nodes: list[dict[str, Any]]) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if not nodes:
        raise ParamsError("No node of the cluster offers a CPU. Add one.")
    mark = runs_folder() / f".{uuid.uuid4().hex}.probe"

    def look() -> tuple[bool, list[str]]:
        from importlib.metadata import distributions

        return mark.exists(), [package.version for package in distributions(name="fedlens")]

    with writing(mark.parent):
        mark.parent.mkdir(exist_ok=True)
        mark.touch()
    try:
        there = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        remote = ray.remote(look)
        seen = ray.get([remote.options(num_cpus=0, scheduling_strategy=s).remote() for s in there])
    finally:
        mark.unlink()
    for node, (sees_folder, versions) in zip(nodes, seen, strict=True):
        name = node["NodeManagerHostname"]
        if __version__ not in versions:
            raise ParamsError(f"The node {name} lacks fedlens {__version__}. Install it there.")
        if not sees_folder:
            raise StorageError(
                f"The node {name} does not see {Path.cwd()}. Work in a folder that every node "
                "mounts at the same path."
            )


def _variables() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key.startswith("MLFLOW_")}


def _remote(**options: Any) -> Callable[..., Any]:
    import ray

    return ray.remote(max_retries=1, **options)(_on_node).remote


def _on_node(setting: tuple[Path, dict[str, str], int], work: Callable, *arguments: Any) -> Any:
    project, variables, threads = setting
    os.chdir(project)
    os.environ.update(variables)
    torch.set_num_threads(threads)
    try:
        return work(*arguments)
    except FedlensError as error:  # Raised, it would come back wrapped in Ray's traceback.
        return error
