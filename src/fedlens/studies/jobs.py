"""Spreading a study's runs over cores or GPUs, with no more threads than there are cores."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor

from fedlens.errors import ParamsError
from fedlens.models.device import choose_compute, usable_gpus
from fedlens.params import Params, load_params
from fedlens.params.schema import Runtime
from fedlens.progress import log
from fedlens.studies.study_run import Cohorts, StudyRun, run_from_json

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PROCESS_DIED = "Its process was killed or crashed. If memory ran out, lower JOBS."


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
        gpus = usable_gpus() if runtime.device in ("auto", "cuda") else []
        devices = [*gpus] or [None]
    if jobs > len(devices):
        log.warning(
            f"JOBS is {jobs}, and there is room for {len(devices)}: one for each core or GPU."
        )
    count = min(jobs, len(devices))
    return [Slot(max(1, cores // count), device) for device in devices[:count]]


def require_importable(runs: Sequence[Params]) -> None:
    if local := {name for run in runs for name in run.own_classes if name.startswith("__main__:")}:
        raise ParamsError(
            f"{min(local)} is defined in this notebook or script, where other processes cannot "
            "find it. Move it to a module, or use one job."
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
    # A pool for each slot, since a worker that dies breaks its whole pool.
    pools, idle = list(map(_new_pool, slots)), list(range(len(slots)))
    waiting, busy = list(reversed(tasks)), dict[Future[None], tuple[int, StudyRun]]()
    try:
        while waiting or busy:
            while waiting and idle:
                at, task = idle.pop(), waiting.pop()
                on_device = {"runtime.device": slots[at].device} if slots[at].device else {}
                sent = replace(task, params=load_params(task.params, on_device))
                busy[pools[at].submit(run_from_json, sent.to_json())] = at, task
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                at, task = busy.pop(future)
                try:
                    future.result()
                except BrokenProcessPool:
                    pools[at] = _new_pool(slots[at])
                    if not task.folder.finished(task.key):
                        task.folder.record(task.key, error=_PROCESS_DIED)
                idle.append(at)
                yield task
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _new_pool(slot: Slot) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        1, env=slot.variables, initializer=_end_with_study, initargs=[os.getpid()]
    )


def _end_with_study(pid: int) -> None:
    """Leave Ctrl-C to the study, and exit if it is killed. The worker's run has a checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            study = psutil.Process(pid)
            while study.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
