"""What a stored run sends to MLflow: aggregates, figures and the model."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fedlens.analysis.results import Results, results_by_split
from fedlens.experiments import run as stored
from fedlens.experiments.redaction import shareable_params
from fedlens.experiments.run import Run, write_summary
from fedlens.experiments.tracking import Tracker
from fedlens.plots.results import held_out_charts, learning_curves
from fedlens.storage.files import writing


def publish(
    run: Run, tracker: Tracker, with_model: bool, results: Mapping[str, Results] | None = None
) -> Run:
    """Doing it again, after an interruption or to add the model, repeats nothing in MLflow.

    `results` are given for a run that has no predictions.
    """
    with writing(run.folder), tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tracker.log_metrics(run.metrics, step=0, seconds=run.metrics["seconds"])
        tracker.log_file(run.folder / stored.HISTORY)
        if with_model and not run.model_uri:
            _publish_figures(run, tracker, results)
            run = replace(run, model_uri=tracker.log_model(run.model_dir, scratch))
            write_summary(run, run.folder / stored.SUMMARY, run.params.model_dump(mode="json"))
        write_summary(run, scratch / stored.SUMMARY, shareable_params(run.params))
        tracker.log_file(scratch / stored.SUMMARY)
    return run


def _publish_figures(run: Run, tracker: Tracker, results: Mapping[str, Results] | None) -> None:
    bundle = run.bundle
    results = results_by_split(run.scored(), bundle.classes) if results is None else results
    charts = held_out_charts(results, bundle, run.params.evaluate.unit)
    charts = {f"{split}_results": chart for split, chart in charts.items()}
    charts["learning_curves"] = learning_curves(run.history, run.metrics, bundle.synthetic)
    (run.folder / "figures").mkdir(exist_ok=True)
    for name, chart in charts.items():
        chart.save(path := run.folder / "figures" / f"{name}.png")
        tracker.log_file(path, "figures")
