"""One tracked run."""

import platform
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from fedlens import __version__
from fedlens.data.cohort import Cohort, prepare
from fedlens.errors import StorageError
from fedlens.experiments import run as stored
from fedlens.experiments.final_metrics import final_metrics
from fedlens.experiments.redaction import flatten, shareable_params
from fedlens.experiments.run import Run, write_summary
from fedlens.experiments.simulation import Outcome, simulate
from fedlens.experiments.tracking import Tracker, tracked_run
from fedlens.federation.server import Row
from fedlens.models.bundle import Bundle
from fedlens.models.engine import Engine
from fedlens.params import Params
from fedlens.params.checks import unused_settings
from fedlens.plots.results import held_out_results, learning_curves
from fedlens.progress import log
from fedlens.storage.files import staged
from fedlens.storage.locations import runs_folder

_LIBRARIES = ("torch", "torchvision", "timm", "flwr", "mlflow", "numpy", "pillow")


def train(params: Params) -> Run:
    """Federate in this process, track the run in MLflow, and store it in `runs/`."""
    cohort = prepare(params)
    for sentence in unused_settings(params, len(cohort.layouts)):
        log.warning(sentence)
    return train_on(cohort, params, tags={})


def train_on(cohort: Cohort, params: Params, tags: Mapping[str, str]) -> Run:
    engine = Engine(params, len(cohort.classes))
    parameters = sum(value.numel() for value in engine.network.parameters())
    trainable = sum(value.numel() for value in engine.network.trainable().values())
    log.info(
        f"{params.train.strategy} on {params.model.backbone}: {trainable:,} of {parameters:,} "
        f"parameters train ({engine.compute})"
    )
    name = params.tracking.run_name or f"{params.train.strategy} {params.model.backbone}"
    name += " (synthetic)" if cohort.synthetic else ""
    with tracked_run(params.tracking, name, {**_provenance(cohort, engine), **tags}) as tracker:
        tracker.log_params(flatten(shareable_params(params)))
        outcome = simulate(params, cohort, engine, lambda row: _report(row, params, tracker))
        for note in outcome.notes:
            log.warning(note)
        metrics = final_metrics(outcome, cohort, params.evaluate.resamples)
        metrics["model/trainable_share"] = trainable / parameters
        metrics["cache/views_computed"] = engine.views_computed
        folder = runs_folder() / tracker.run_id
        run = Run(tracker.run_id, folder, params, metrics, outcome.notes, cohort.fingerprint, "")
        # The local copy comes first: a tracking server that is down must not cost the run.
        _store(run, cohort, engine, outcome)
        return _publish(run, tracker)


def _provenance(cohort: Cohort, engine: Engine) -> dict[str, str]:
    return {
        "data.fingerprint": cohort.fingerprint,
        "data.synthetic": str(cohort.synthetic).lower(),
        "model.frozen_digest": engine.frozen_digest,
        "runtime.compute": str(engine.compute),
        "version.fedlens": __version__,
        "version.python": platform.python_version(),
        **{f"version.{name}": version(name) for name in _LIBRARIES},
    }


def _report(row: Row, params: Params, tracker: Tracker) -> None:
    number, rounds = int(row["round"]), params.train.rounds
    tracker.log_metrics({f"round/{k}": v for k, v in row.items() if k != "round"}, step=number)
    shown = {"train/loss": "train loss", "val/loss": "val loss", "val/auc": "val AUC"}
    figures = "  ".join(f"{text} {row[key]:.3f}" for key, text in shown.items() if key in row)
    figures = figures.replace("nan", "undefined")
    log.info(f"round {number:{len(str(rounds))}}/{rounds}  {figures}  {row['seconds']:.1f} s")


def _store(run: Run, cohort: Cohort, engine: Engine, outcome: Outcome) -> None:
    own = {client: kept.checkpoint for client, kept in outcome.kept.items() if client is not None}
    try:
        with staged(run.folder) as scratch:
            Bundle(
                folder=scratch / stored.MODEL,
                classes=cohort.classes,
                positive=cohort.positive,
                image=run.params.data.image,
                backbones=tuple(branch.name for branch in engine.network.branches),
                synthetic=cohort.synthetic,
                cropped=bool(cohort.manifest["crop"].notna().any()),
                clients=tuple(own),
            ).save(engine.network, own)
            cohort.manifest.to_parquet(scratch / stored.MANIFEST)
            outcome.predictions.to_parquet(scratch / stored.PREDICTIONS)
            outcome.history.to_parquet(scratch / stored.HISTORY)
            write_summary(run, scratch / stored.SUMMARY, run.params.model_dump(mode="json"))
    except OSError as error:
        raise StorageError(
            f"The run cannot be saved in {run.folder.parent}: {error.strerror}. Free some space "
            "or work in a folder that you can write to."
        ) from error


def _publish(run: Run, tracker: Tracker) -> Run:
    """Send MLflow the aggregates, the figures and the model."""
    tracker.log_metrics(run.metrics)
    tracker.log_file(run.folder / stored.HISTORY)
    classes, synthetic = run.bundle.classes, run.bundle.synthetic
    charts = {"learning_curves": learning_curves(run.history, run.metrics, synthetic)}
    for split, rows in run.predictions.query("split != 'val'").groupby("split"):
        charts[f"{split}_results"] = held_out_results(rows, classes, run.bundle.positive, synthetic)
    (run.folder / "figures").mkdir()
    for name, chart in charts.items():
        chart.save(path := run.folder / "figures" / f"{name}.png")
        tracker.log_file(path, "figures")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run = replace(run, model_uri=tracker.log_model(run.model_dir, scratch))
        write_summary(run, run.folder / stored.SUMMARY, run.params.model_dump(mode="json"))
        write_summary(run, scratch / stored.SUMMARY, shareable_params(run.params))
        tracker.log_file(scratch / stored.SUMMARY)
    return run
