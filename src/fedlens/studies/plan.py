"""A study before it starts: every run is known, valid and timed."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from fedlens.data.cohort import with_kind
from fedlens.errors import DataError, FedlensError
from fedlens.experiments.plan import resolve
from fedlens.experiments.simulation import Simulation
from fedlens.experiments.workspace import run_key
from fedlens.params import Params, load_params
from fedlens.params.studies import EACH_SITE
from fedlens.params.unused import sentences, unused_keys
from fedlens.progress import in_words, log, quiet
from fedlens.studies.cells import Cell, expand, refuse_cells
from fedlens.studies.cluster import connect
from fedlens.studies.estimate import Estimator
from fedlens.studies.folder import StudyFolder
from fedlens.studies.jobs import Slot, slots_for
from fedlens.studies.study_run import Cohorts
from fedlens.studies.summary import scored_rows


@dataclass(frozen=True, repr=False)
class PlannedRun:
    cell: Cell
    params: Params
    key: str

    @property
    def repeat(self) -> dict[str, int]:
        """What tells it from the cell's other runs."""
        split = self.params.data.split
        return {"seed": self.params.seed} | ({"fold": split.fold} if split.folds else {})

    @property
    def name(self) -> str:
        return ", ".join(
            [self.cell.name, *(f"{key} {value}" for key, value in self.repeat.items())]
        )

    def __repr__(self) -> str:
        return f"PlannedRun({self.name!r})"


@dataclass(frozen=True, repr=False)
class Plan:
    """A study before it starts.

    Attributes:
        cells, runs: All of them.
        finished: How many runs an earlier command has made, which are not made again.
        seconds, model_bytes: Estimates of the time and the disk space that the rest will take.
    """

    params: Params
    cells: Sequence[Cell]
    runs: Sequence[PlannedRun]
    finished: int
    seconds: float
    slots: Sequence[Slot]
    folder: StudyFolder
    cohorts: Cohorts
    cluster: str | None = None
    jobs: int = 1
    model_bytes: int = 0

    def __repr__(self) -> str:
        return (
            f"{self.params.ablation.name}: {len(self.runs)} runs in {len(self.cells)} cells, "
            f"{self.finished} finished already; about {in_words(self.seconds)} to go"
        )


def plan_study(params: Params, jobs: int = 1, cluster: str | None = None) -> Plan:
    """Check every cell against the data and the model, and estimate the time. No run starts.

    Args:
        params: Params with an `ablation` section.
        jobs: Runs at a time, each with its share of the cores or a GPU of its own.
        cluster: The `host:port` of a Ray cluster that is up already.

    Returns:
        A plan, which `ablate` takes.

    Examples:
        >>> import fedlens
        >>> params = fedlens.example_params({"ablation.axes": {"train.lr": [0.001, 0.01]}})
        >>> [run.name for run in fedlens.plan_study(params).runs]
        ['lr=0.001, seed 42', 'lr=0.01, seed 42']
    """
    ablation, cohorts = params.ablation, Cohorts()
    cells = expand(params)
    slots = slots_for(min(jobs, 1) if cluster else jobs, [cell.params for cell in cells])
    # Jobs on one CPU share its cores, so they save little; each GPU or node is a gain in full.
    speed = len(slots) if slots[0].device else 1.0
    if cluster:
        with connect(cluster, jobs, [cell.params for cell in cells]) as connected:
            speed = connected.places / (1 if connected.gpus else jobs)
    if EACH_SITE in ablation.axes.values():
        cells = expand(params, _sites(cohorts, cells[0].params))
    log.info(f"{ablation.name}: checking and timing {len(cells)} cells")
    by_cell, problems = {}, {}
    for cell in cells:
        try:
            repeats = cell.runs(ablation.seeds)
            by_cell[cell] = [PlannedRun(cell, p, run_key(p, cohorts(p))) for p in repeats]
        except FedlensError as error:
            problems[cell.name] = error
    runs = [run for cell_runs in by_cell.values() for run in cell_runs]
    if runs and (kind := cohorts(runs[0].params).target.kind) != runs[0].params.data.target.kind:
        return plan_study(with_kind(params, kind), jobs, cluster)
    folder = _folder(params, list(cells[0].labels), runs)
    estimator, seconds, finished = Estimator(), 0.0, len(runs)
    for cell, cell_runs in by_cell.items():
        if left := [run for run in cell_runs if not folder.finished(run.key)]:
            finished -= len(left)
            try:
                seconds += _check_and_time(left, cohorts, estimator)
            except FedlensError as error:
                problems[cell.name] = error
    refuse_cells(problems)
    size = estimator.model_bytes
    _warn_of_unused_settings(cells, cohorts)
    if size > (free := shutil.disk_usage(".").free):
        log.warning(
            f"The runs' models will take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. "
            "Free some space, or use fewer seeds."
        )
    return Plan(
        params, cells, runs, finished, seconds / speed, slots, folder, cohorts, cluster, jobs, size
    )


def _folder(params: Params, axes: list[str], runs: Sequence[PlannedRun]) -> StudyFolder:
    sources = {name: str(source.path or "") for name, source in params.data.sites.items()}
    experiment = params.tracking.experiment
    folder = StudyFolder.of(params.ablation.name, axes, sources, experiment)
    return folder.or_earlier({run.key: run.name for run in runs}, experiment)


def _sites(cohorts: Cohorts, params: Params) -> list[str]:
    manifest = cohorts(load_params(params, {"data.hold_out": None})).manifest
    sites = manifest.loc[manifest["split"] == "train", "site"].unique().tolist()
    if len(sites) < 2:
        raise DataError("Leaving one site out needs at least two. Add a site to data.sites.")
    return sites


def _check_and_time(runs: Sequence[PlannedRun], cohorts: Cohorts, estimator: Estimator) -> float:
    params = runs[0].params
    cohort = cohorts(params)
    params = (plan := resolve(params, cohort)).params
    splits = set(scored_rows(cohort.manifest, params)["split"])
    if not splits:
        raise DataError("There are no test images to compare on. Raise data.split.test.")
    with quiet(logging.WARNING):
        simulation = Simulation(plan, estimator.engine(params, cohort))
        if "external" in splits and not simulation.start.shared:
            raise DataError(
                "Each site has its own model, so none can be scored on a site that is held out. "
                "Leave the cell out, or compare on data.split.test."
            )
        estimator.add_models([resolve(run.params, cohort).params for run in runs], cohort)
        seconds = estimator.seconds(params, cohort, len(runs))
        if "lesion" in params.model.features:
            seconds += sum(estimator.lesion_seconds(params, cohorts(run.params)) for run in runs)
        return seconds


def _warn_of_unused_settings(cells: Sequence[Cell], cohorts: Cohorts) -> None:
    sites = len(cohorts(cells[0].params).layouts)
    first, *others = (unused_keys(cell.params, sites) for cell in cells)
    for sentence in sentences({k: why for k, why in first.items() if all(k in o for o in others)}):
        log.warning(sentence)
