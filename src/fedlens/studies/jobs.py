"""Spreading a study's runs over cores or GPUs, with no more threads than there are cores."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any

import torch

from fedlens.errors import ParamsError, StorageError
from fedlens.models.device import choose_compute
from fedlens.params import Params, load_params
from fedlens.params.schema import Runtime
from fedlens.progress import log
from fedlens.studies.study_run import Cohorts, StudyRun

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Ctrl-C is the study's to handle. The flag is CREATE_NEW_PROCESS_GROUP.
_APART: dict[str, Any] = {"creationflags": 0x200} if os.name == "nt" else {"process_group": 0}


@dataclass(frozen=True)
class Slot:
    threads: int
    device: str | None = None
    """A GPU of its own; None leaves `runtime.device` as it is."""

    @property
    def variables(self) -> dict[str, str]:
        """What keeps a new process to these threads."""
        return dict.fromkeys(_THREAD_VARIABLES, str(self.threads))


def slots_for(jobs: int, runs: Sequence[Params]) -> list[Slot]:
    slots = divide_machine(jobs, runs[0].runtime)
    if len(slots) > 1:
        require_importable(runs)
    return slots


def divide_machine(jobs: int, runtime: Runtime) -> list[Slot]:
    if jobs < 1:
        raise ParamsError(f"JOBS cannot be {jobs}. Give 1 or more.")
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    devices: list[str | None] = [None] * cores
    if choose_compute(runtime).device.type != "cpu":
        any_gpu = torch.cuda.is_available() and runtime.device in ("auto", "cuda")
        devices = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if any_gpu else [None]
    if jobs > len(devices):
        log.warning(
            f"JOBS is {jobs}, and there is room for {len(devices)}: one for each core or GPU."
        )
    count = min(jobs, len(devices))
    return [Slot(max(1, cores // count), device) for device in devices[:count]]


def require_importable(runs: Sequence[Params]) -> None:
    if own := {name for run in runs for name in run.own_classes if name.startswith("__main__:")}:
        raise ParamsError(
            f"{min(own)} is defined in this notebook or script, where other processes cannot find "
            "it. Move it to a module, or use one job."
        )


def run_tasks(
    tasks: Sequence[StudyRun], slots: Sequence[Slot], cohorts: Cohorts
) -> Iterator[StudyRun]:
    """Yield each task as it ends."""
    if len(slots) > 1:
        yield from _in_workers(tasks, slots)
        return
    for task in tasks:
        task.run(cohorts)
        yield task


def _in_workers(tasks: Sequence[StudyRun], slots: Sequence[Slot]) -> Iterator[StudyRun]:
    waiting, workers = list(reversed(tasks)), [_Worker(slot) for slot in slots]
    # A thread waits for each, since Windows cannot select on pipes.
    with ThreadPoolExecutor(len(workers)) as listeners:
        try:
            idle, busy = workers.copy(), dict[Future[str], tuple[_Worker, StudyRun]]()
            while waiting or busy:
                while waiting and idle:
                    worker, task = idle.pop(), waiting.pop()
                    busy[listeners.submit(worker.send(task).readline)] = worker, task
                for answer in wait(busy, return_when=FIRST_COMPLETED).done:
                    worker, task = busy.pop(answer)
                    worker.receive(task, answer.result())
                    idle.append(worker)
                    yield task
        finally:
            for worker in workers:
                worker.stop()


class _Worker:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._process: Any = None

    def send(self, task: StudyRun) -> IO[str]:
        """Return the stream on which the answer will come."""
        if self._process is None:
            environment = os.environ | self._slot.variables
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedlens.studies.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=environment,
                **_APART,
            )
        if device := self._slot.device:
            task = replace(task, params=load_params(task.params, {"runtime.device": device}))
        with suppress(OSError):  # `receive` reports a process that has died.
            print(task.to_json(), file=self._process.stdin, flush=True)
        return self._process.stdout

    def receive(self, task: StudyRun, line: str) -> None:
        if not line:
            status = self._process.wait()
            self.stop()
            if not task.folder.finished(task.key):
                advice = "If memory ran out, lower JOBS."
                task.folder.record(
                    task.key, error=f"Its process ended with status {status}. {advice}"
                )
        elif storage_error := json.loads(line):
            raise StorageError(storage_error)

    def stop(self) -> None:
        if self._process is not None:
            with suppress(OSError), self._process:
                self._process.kill()
        self._process = None
