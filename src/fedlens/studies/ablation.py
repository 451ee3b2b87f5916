"""Running an ablation: every run that has not finished, under one parent run in MLflow."""

import time
from collections.abc import Iterator

import pandas as pd

from fedlens.errors import short_path
from fedlens.experiments.recording import publish, run_name
from fedlens.experiments.run import Run, load_run
from fedlens.experiments.served import as_trained
from fedlens.experiments.tracking import (
    DESCRIPTION_TAG,
    MOST_SITES_TRACKED,
    Tracker,
    is_tracked,
    reopened,
    tracked_run,
)
from fedlens.experiments.workspace import locked
from fedlens.models.adjustment import is_measured
from fedlens.params import Params, load_params
from fedlens.progress import log
from fedlens.storage.csv_files import write_csv
from fedlens.storage.files import writing
from fedlens.studies.cells import Cell
from fedlens.studies.cluster import WorkerLost, connect
from fedlens.studies.jobs import run_tasks
from fedlens.studies.plan import Plan, PlannedRun, plan_study
from fedlens.studies.study import Study
from fedlens.studies.study_run import StudyRun, run_from_json
from fedlens.studies.summary import CellRuns, metrics_and_costs


def ablate(params: Params | Plan, jobs: int = 1, cluster: str | None = None) -> Study:
    """Run a study. A run that fails stops no other, and a finished one is not repeated.

    Args:
        params: Params with an `ablation` section, or what `plan_study` gave.
        jobs: Runs at a time, each with its share of the cores or a GPU of its own.
        cluster: The `host:port` of a Ray cluster that is up already.

    Returns:
        The study, with `results` for each run and a `summary` for each cell.

    Examples:
        >>> import fedlens
        >>> params = fedlens.example_params({"ablation.axes": {"train.lr": [0.001, 0.01]}})
        >>> fedlens.ablate(params).summary["train.lr"].tolist()
        [0.001, 0.01]
    """
    plan = params if isinstance(params, Plan) else plan_study(params, jobs, cluster)
    log.info(repr(plan))
    settings, folder = plan.params.ablation, plan.folder
    experiment, tags = plan.params.tracking.experiment, {"fedlens.kind": "ablation"}
    name = run_name(settings.name, plan.cohorts(plan.runs[0].params).synthetic)
    with (
        locked(folder.folder, "study"),
        tracked_run(folder, experiment, name, tags) as parent,
    ):
        _run_what_is_left(plan, parent)
        parent.adopt({run.key: run.name for run in plan.runs})
        study = _collect(plan, parent.run_id)
        if _log_models(study):
            study = _collect(plan, parent.run_id)  # Those runs now have a model_uri.
        _save(study, parent)
        parent.failed = bool(study.failures)
    log.info(f"Tables and figures: {short_path(study.folder)}")
    return study


def _run_what_is_left(plan: Plan, parent: Tracker) -> None:
    tasks = [
        StudyRun(
            run.key,
            load_params(run.params, {"tracking.run_name": run.name}),
            parent.child_tags(run.key) | {"cell": run.cell.name},
            plan.folder,
        )
        for run in plan.runs
        if not plan.folder.finished(run.key)
    ]
    began = time.perf_counter()
    for number, task in enumerate(_as_they_end(tasks, plan), 1):
        place = f"{number:{len(str(len(tasks)))}}/{len(tasks)}  {task.params.tracking.run_name}"
        if error := plan.folder.error(task.key):
            log.warning(f"{place} failed: {error}")
        else:
            log.info(f"{place}  ({time.perf_counter() - began:.0f} s in all)")


def _as_they_end(tasks: list[StudyRun], plan: Plan) -> Iterator[StudyRun]:
    if not (plan.cluster and tasks):
        yield from run_tasks(tasks, plan.slots, plan.cohorts)
        return
    with connect(plan.cluster, plan.jobs, [task.params for task in tasks]) as cluster:
        for index, result in cluster.map(run_from_json, [(task.to_json(),) for task in tasks]):
            if isinstance(result, WorkerLost) and not plan.folder.finished(tasks[index].key):
                plan.folder.record(tasks[index].key, error=str(result))
            yield tasks[index]


def _collect(plan: Plan, run_id: str) -> Study:
    folder, rows, failures = plan.folder, [], {}
    by_cell: dict[Cell, dict[int, list[Run | None]]] = {cell: {} for cell in plan.cells}
    runs = {one.key: load_run(done) for one in plan.runs if (done := folder.finished(one.key))}
    if not all(is_measured(run.model_dir) for run in runs.values()):
        # Runs from before 0.3.0 have no operating point, and cells must decide alike.
        runs = {key: as_trained(run) for key, run in runs.items()}
    for planned in plan.runs:
        if (run := runs.get(planned.key)) is None:
            failures[planned.name] = folder.error(planned.key) or "Its folder was deleted."
        by_cell[planned.cell].setdefault(planned.params.seed, []).append(run)
        rows.append(_row(planned, run, failures.get(planned.name), plan.params.ablation.metric))
    cells = {cell: _whole_seeds(by_seed) for cell, by_seed in by_cell.items()}
    return Study(plan.params, run_id, folder.folder, pd.DataFrame(rows), failures, cells)


def _row(planned: PlannedRun, run: Run | None, error: str | None, metric: str) -> dict[str, object]:
    metrics = metrics_and_costs(run, metric) if run else {}
    if run and run.manifest["client"].nunique() > MOST_SITES_TRACKED:
        metrics = {key: value for key, value in metrics.items() if not key.startswith("site/")}
    ending = {"run_id": run and run.run_id, "error": error}
    return {**planned.cell.labels, **planned.repeat, **ending, **metrics}


def _whole_seeds(by_seed: dict[int, list[Run | None]]) -> CellRuns | None:
    whole = {seed: list(filter(None, runs)) for seed, runs in by_seed.items() if all(runs)}
    return CellRuns(whole) if whole else None


def _log_models(study: Study) -> bool:
    which = study.params.ablation.log_models
    wanted = [study.winner] if which == "winner" else []
    if which == "all":
        wanted = [run for cell_runs in study.cells.values() if cell_runs for run in cell_runs.runs]
    for run in (run for run in wanted if run and is_tracked(run.run_id)):
        run = load_run(run.run_id)  # As it is stored, however the study has read it.
        with reopened(run.run_id) as tracker:
            publish(run, tracker, with_model=True)
    return any(wanted)


def _save(study: Study, parent: Tracker) -> None:
    """Save the tables, without errors' texts, which can hold paths and would reach MLflow."""
    failed = study.results["error"].notna()
    with writing(study.folder):
        for stem in ("clients", "curves", "comparison", "privacy", "sites"):
            for path in study.folder.glob(f"{stem}.*"):
                path.unlink()  # This time there may be no such thing.
        paths = [study.folder / "runs.csv", study.folder / "cells.csv"]
        write_csv(study.results.drop(columns="error").assign(failed=failed), paths[0])
        write_csv(study.summary, paths[1])
        for name, table in study.tables.items():
            paths += table.save(study.folder / name)
        for name, chart in study.charts.items():
            paths.append(study.folder / f"{name}.png")
            chart.save(paths[-1])
    for path in paths:
        parent.log_file(path)
    parent.set_tag(DESCRIPTION_TAG, study.tables["comparison"].to_markdown())
    parent.set_tag("winner", study.winner.run_id if study.winner else "none")
