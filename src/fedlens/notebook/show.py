"""What the notebooks' cells call. Imports are local: the data notebook never needs PyTorch."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.display import display

from fedlens.data.cohort import Cohort
from fedlens.data.store import ImageStore
from fedlens.params import Params, load_params
from fedlens.plots import cohort as cohort_plots
from fedlens.plots.comparison import site_comparison
from fedlens.report import cohort as cohort_tables
from fedlens.report.table import Table
from fedlens.storage.cache import Cache

if TYPE_CHECKING:
    from fedlens.experiments.baselines import Comparison
    from fedlens.experiments.run import Run


def start(params_file: str | None, overrides: Mapping[str, Any]) -> Params:
    """Load the params. JupyterLab starts in `notebooks/`, so first move to the project folder."""
    # Our progress is plain text, so libraries' wish for notebook widgets is beside the point.
    warnings.filterwarnings("ignore", message="IProgress not found")
    if Path.cwd().name == "notebooks" and "FEDLENS_KEEP_FOLDER" not in os.environ:
        os.chdir(Path.cwd().parent)
    return load_params(params_file, overrides)


def _show(item: object, **marks: object) -> None:
    """`fedlens run` prints `echo` outputs, and sends only `shareable` ones to MLflow."""
    display(item, metadata={"fedlens": {"echo": isinstance(item, Table), **marks}})


def sites(cohort: Cohort) -> None:
    _show(cohort_tables.sites_table(cohort), shareable=True)


def splits(cohort: Cohort) -> None:
    _show(cohort_tables.splits_table(cohort), shareable=True)
    _show(cohort_plots.class_balance(cohort), shareable=True)


def audit(cohort: Cohort) -> None:
    _show(cohort_tables.audit_table(cohort), shareable=True)


def model_inputs(cohort: Cohort, params: Params) -> None:
    store = ImageStore(params.data.image, Cache(params.runtime.cache_gb))
    _show(cohort_plots.model_inputs(cohort, store))


def learning(run: "Run") -> None:
    from fedlens.plots.results import learning_curves

    chart = learning_curves(run.history, run.metrics, run.bundle.synthetic)
    _show(chart, shareable=True, run_id=run.run_id)


def results(run: "Run") -> None:
    from fedlens.plots.results import held_out_results
    from fedlens.report.results import metrics_table

    _show(metrics_table(run), shareable=True, run_id=run.run_id)
    bundle = run.bundle
    if len(test := run.predictions.query("split == 'test'")):
        _show(
            held_out_results(test, bundle.classes, bundle.positive, bundle.synthetic),
            shareable=True,
        )


def comparison(compared: "Comparison") -> None:
    from fedlens.report.results import comparison_table

    synthetic = any(run.bundle.synthetic for run in compared.runs.values())
    _show(site_comparison(compared.table, list(compared.runs), synthetic), shareable=True)
    _show(comparison_table(compared), shareable=True)


def next_steps(run: "Run") -> None:
    client = " --client NAME" if run.bundle.clients else ""
    steps = (
        f"Model, predictions and figures: {os.path.relpath(run.folder)}",
        "Compare runs in MLflow: make ui",
        f"Classify images: fedlens predict {run.run_id} FOLDER{client}",
    )
    _show(Table("Where to look next", pd.DataFrame(), steps), run_id=run.run_id)
