"""The HTML report, of a run or of a study."""

from collections import defaultdict
from pathlib import Path

import pandas as pd

from fedlens.display.page import SHAREABLE
from fedlens.display.sections import Section
from fedlens.display.table import EstimateCell, Table, on_synthetic
from fedlens.errors import ParamsError
from fedlens.evaluation.choice import Overrides
from fedlens.evaluation.evaluate import evaluate
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.validation import Validation
from fedlens.experiments.recording import publish_report
from fedlens.experiments.run import Run
from fedlens.metrics.from_rows import pooled_rows
from fedlens.metrics.over_seeds import OverSeeds
from fedlens.report import run_report
from fedlens.report.methods import methods_of, methods_section
from fedlens.report.validation_report import write_validation_report
from fedlens.studies.cells import as_text
from fedlens.studies.study import Study
from fedlens.targets.metric import METRIC_NAMES, metric_name

_STATISTICS = (
    "A cell's figure is its mean over the seeds. Its 95% interval adds the variance between seeds "
    "to that between test patients, which comes from bootstrap resamples of whole groups, each "
    "with its own Student's quantile. Differences are paired by seed and by image, are means of "
    "the differences within sites, and have Bonferroni's correction."
)


def write_report(subject: Run | Evaluation | Study, overrides: Overrides = None) -> Path:
    """Write one HTML page that needs no other file, with its figures and tables beside it.

    For a run, it trains the baselines that are not stored.

    Args:
        subject: A run, an evaluation, a validation or a study.
        overrides: For a run, keys under `evaluate`.

    Returns:
        The path of `report/report.html`, in the run's or the study's folder.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params({"evaluate.baselines": []}))
        >>> page = fedlens.write_report(run)
        >>> page.name, (page.parent / "tables" / "by-site.csv").exists()
        ('report.html', True)
    """
    if overrides and not isinstance(subject, Run):
        raise ParamsError("Overrides are for a run. An evaluation or a study has its settings.")
    if isinstance(subject, Study):
        return _study_report(subject)
    if isinstance(subject, Validation):
        return write_validation_report(subject)
    if isinstance(subject, Run):
        subject = evaluate(subject, overrides)
    if not isinstance(subject, Evaluation):
        raise ParamsError("A report is of a run or a study. Open a run's id with fedlens.load_run.")
    return run_report.write_run_report(subject)


def _study_report(study: Study) -> Path:
    if not study.finished:
        raise ParamsError("No run of this study has finished, so there is nothing to report.")
    runs = [run for cell_runs in study.finished.values() for run in cell_runs.runs]
    first, cell = Evaluation(runs[0]), next(iter(study.finished))
    tables, charts = dict(study.tables), dict(study.charts)
    cohort = run_report.cohort(first)
    cohort.items = {"whose": f"The data of the first cell, {cell.name}.", **cohort.items}
    privacy = Section(
        "Privacy", {"covers": "No cell has differential privacy or secure aggregation."}
    )
    if "privacy" in tables:
        privacy.items = {"privacy": tables.pop("privacy")}
        privacy.items |= {"privacy-utility": charts.pop("privacy")} if "privacy" in charts else {}
    charts = {f"{name}-figure" if name in tables else name: chart for name, chart in charts.items()}
    results = Section("Results", {"comparison": tables.pop("comparison"), **charts, **tables})
    failed = [f"{len(study.failures)} run(s) failed."] if study.failures else []
    errors = _calibration(study)
    sections = [
        results,
        cohort,
        *([Section("Calibration", {"calibration": errors})] if errors.rows.shape[1] > 1 else []),
        privacy,
        run_report.limits(runs, failed),
        methods_section(_methods(study)),
    ]
    name = study.params.ablation.name
    page = run_report.finish(
        study.folder, f"Study: {name}", f"MLflow run {study.run_id}.", runs[0], sections
    )
    publish_report(study.run_id, page.with_name(SHAREABLE))
    return page


def _methods(study: Study) -> dict[str, list[str]]:
    """Say once what all cells share, and then what sets some apart."""
    by_cell = {
        cell.name: methods_of(run := own.runs[0], run.params.evaluate, None)
        for cell, own in study.finished.items()
    }
    parts = {"Design": [_design(study)]}
    for part in next(iter(by_cell.values())):
        cells_of = defaultdict(list)
        for name, methods in by_cell.items():
            for sentence in dict.fromkeys(methods[part]):
                cells_of[sentence].append(name)
        parts[part] = [
            sentence if len(cells) == len(by_cell) else f"In {'; '.join(cells)}: {sentence}"
            for sentence, cells in cells_of.items()
        ]
    return parts | {"Comparison": [], "Statistics": [_STATISTICS]}


def _calibration(study: Study) -> Table:
    rows = []
    for cell, cell_runs in study.finished.items():
        bundle, groups = cell_runs.runs[0].bundle, cell_runs.images["group"].nunique()
        errors = [
            pooled_rows(scored, bundle.target, cell_runs.runs[0].params.evaluate).calibration_errors
            for scored in cell_runs.scored.values()
        ]
        means = {name: OverSeeds([of_run[name] for of_run in errors], groups) for name in errors[0]}
        cells = {
            METRIC_NAMES[n]: EstimateCell(m.mean, *m.share_interval(), digits=3)
            for n, m in means.items()
        }
        rows.append({"cell": cell.name} | cells)
    title = f"Test calibration{on_synthetic(bundle.synthetic)}"
    note = "ECE errs upwards on few images."
    return Table(title, pd.DataFrame(rows), (note,), most_rows=None)


def _design(study: Study) -> str:
    settings, labels = study.settings, pd.DataFrame(cell.labels for cell in study.cells)
    axes = " by ".join(
        f"{axis} ({', '.join(map(as_text, labels[axis].unique()))})" for axis in labels
    )
    seeds = ", ".join(map(str, settings.seeds or [study.params.seed]))
    return (
        f"We compared {len(study.cells)} cells: {axes}, with the seed(s) {seeds}. Cells were "
        f"ranked on validation {metric_name(settings.metric)}. The margin for non-inferiority was "
        f"{settings.margin:g}. Sizes and kept rounds below are those of each cell's first run."
    )
