"""What the cells of the ablation and tuning notebooks call."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from fedlens.display.table import Table
from fedlens.errors import FedlensError, short_path
from fedlens.notebook.show import enter_project, present
from fedlens.params import Params
from fedlens.progress import quiet
from fedlens.studies.files import PRIVACY_STUDIES, Kind, load_studies

if TYPE_CHECKING:
    from fedlens.studies.plan import Plan
    from fedlens.studies.search import Search
    from fedlens.studies.study import Study


def start(
    kind: Kind, names: Sequence[str] | str, params_file: str | None, overrides: Mapping[str, Any]
) -> list[Params]:
    enter_project()
    return load_studies(
        kind, [names] if isinstance(names, str) else [*names], params_file, overrides
    )


def start_privacy(
    names: Sequence[str] | str, params_file: str | None, overrides: Mapping[str, Any]
) -> list[Params]:
    return start("ablation", names or PRIVACY_STUDIES, params_file, overrides)


def plans(planned: Sequence["Plan"], dry_run: bool) -> None:
    from fedlens.progress import in_words

    rows = pd.DataFrame(
        {
            "study": plan.params.ablation.name,
            "cells": len(plan.cells),
            "runs": len(plan.runs),
            "finished": plan.finished,
            "time to go": in_words(plan.seconds),
            "GB of models": f"{plan.model_bytes / 1e9:.1f}",
        }
        for plan in planned
    )
    total = in_words(sum(plan.seconds for plan in planned))
    notes = [f"Every cell is valid. In all: {rows['runs'].sum()} runs, and about {total} to go."]
    if len(planned) > 1:
        notes.append("Each is timed as if it came first. Those that share a backbone take less.")
    if dry_run:
        notes.append("This is a dry run, so nothing is trained.")
    present(Table("The plan", rows, tuple(notes)), shareable=True)


def results(studies: Sequence["Study"]) -> None:
    for study in studies:
        present(study.tables["comparison"], shareable=True, run_id=study.run_id)
        if "sites" in study.tables:
            present(study.tables["sites"], shareable=True)
        for chart in study.charts.values():
            present(chart, shareable=True)
        present(study.tables["costs"], shareable=True)
        if "privacy" in study.tables:
            present(study.tables["privacy"], shareable=True)
        if "clients" in study.tables:
            present(study.tables["clients"], shareable=True, echo=False)


def privacy(studies: Sequence["Study"]) -> None:
    for study in studies:
        if "privacy" in study.tables:
            present(study.tables["privacy"], shareable=True)
        if chart := study.charts.get("privacy", study.charts.get("comparison")):
            present(chart, shareable=True)
        present(study.tables["comparison"], shareable=True, run_id=study.run_id)


def membership(studies: Sequence["Study"]) -> None:
    from fedlens.display.plots.privacy import attack_curves
    from fedlens.evaluation.attacks.audit import audit_membership
    from fedlens.report.privacy import membership_table
    from fedlens.studies.privacy import runs_to_audit

    for study in studies[:1]:
        runs = runs_to_audit(study.finished)
        if audits := {name: audit_membership(run) for name, run in runs.items()}:
            synthetic = any(run.bundle.synthetic for run in runs.values())
            curves = attack_curves({name: a.scores for name, a in audits.items()}, synthetic)
            table = membership_table(audits)
            table.save(study.folder / "membership")
            curves.save(study.folder / "membership.png")
            present(table, shareable=True)
            present(curves, shareable=True)


def inversion(studies: Sequence["Study"]) -> None:
    from fedlens.evaluation.attacks.inversion import audit_updates
    from fedlens.report.privacy import inversion_table

    for study in (study for study in studies[:1] if study.finished):
        run = next(iter(study.finished.values())).runs[0]
        with quiet(logging.WARNING):
            similarities = audit_updates(study.params)
        table = inversion_table(similarities, run.bundle.synthetic)
        table.save(study.folder / "inversion")
        present(table, shareable=True)


def reports(studies: Sequence["Study"]) -> None:
    from fedlens.report.study_report import write_report

    if pages := tuple(short_path(write_report(study)) for study in studies if study.finished):
        present(Table("Reports", pd.DataFrame(), pages))


def searches(finished: Sequence["Search"]) -> None:
    for search in finished:
        present(search.chart, shareable=True)
        present(search.table, shareable=True, run_id=search.run_id)


def stop_if_any_failed(studies: Sequence["Study | Search"]) -> None:
    failures = [f"\n  {name}: {why}" for study in studies for name, why in study.failures.items()]
    if failures:
        raise FedlensError(
            f"{len(failures)} run(s) failed, and the rest finished:{''.join(failures)}"
        )
