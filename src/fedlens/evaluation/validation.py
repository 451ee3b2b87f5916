"""A stored model's figures at a hospital that took no part in its run."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fedlens.data.cohort import Cohort, prepare_for_model
from fedlens.data.images.store import image_refs
from fedlens.display.page import PAGE, REPORT
from fedlens.display.table import metric_cell
from fedlens.errors import DataError, ParamsError
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.choice import Overrides
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.overlap import Overlap
from fedlens.evaluation.stored_model import StoredModel
from fedlens.evaluation.subgroups import subgroups
from fedlens.experiments.received import NewData, Received
from fedlens.experiments.run import PREDICTIONS, Run
from fedlens.experiments.served import AS_TRAINED, CALIBRATED
from fedlens.metrics.decisions import decided
from fedlens.metrics.from_rows import with_logits
from fedlens.metrics.patients import require_poolable
from fedlens.metrics.tables import run_metrics
from fedlens.models.adjustment import read_calibration
from fedlens.models.bundle import Bundle
from fedlens.models.engine import Engine
from fedlens.models.predict import Predictor
from fedlens.params import Params
from fedlens.params.evaluate import Calibration
from fedlens.storage.csv_files import write_csv
from fedlens.storage.files import file_digest, signature, staged, writing
from fedlens.storage.locations import runs_folder

OVERLAP = "overlap.csv"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _Scored(Run):
    """The new images as a run's external set, so that every table and figure serves them."""

    model: Path

    @property
    def model_dir(self) -> Path:
        return self.model


@dataclass(frozen=True, repr=False)
class Validation(Evaluation):
    """A stored model's figures on another hospital's images, as `predict` scores them.

    Attributes:
        metrics: One row for each `scope`, `name` and `metric`, with `value`, `low` and `high`.
        predictions: One row for each scored image, with `p_<class>`, `prediction` and `model`.
        calibration: Its `metrics` say how well the probabilities hold here. Nothing is refitted.
        overlap: The images that were left out, since the model had seen them or their patient.
        notes: What was checked, and what a reader of the figures should know.
        report: The path of the HTML page.
    """

    client: str | None
    new: Cohort
    stages: Calibrated
    overlap: pd.DataFrame

    @property
    def predictions(self) -> pd.DataFrame:
        return self.run.predictions

    @property
    def notes(self) -> list[str]:
        return self.run.notes

    @property
    def report(self) -> Path:
        return self.run.folder / REPORT / PAGE

    @property
    def calibration(self) -> Calibrated:
        return self.stages

    @property
    def decision_rule(self) -> str:
        if not self.stages.source:
            return super().decision_rule
        return "The model has its stored calibration and operating point, as in predict."

    def _models(self, rows: pd.DataFrame) -> Iterator[tuple[StoredModel, pd.DataFrame]]:
        yield StoredModel(self.run, _owner(self.run.bundle, self.client)), rows

    def __repr__(self) -> str:
        auc = metric_cell(self.run.metrics, "external/auc", digits=3)
        return f"Validation on {len(self.predictions):,} images: AUC {auc}"


def score_elsewhere(
    bundle: Bundle, data: NewData, overrides: Overrides, client: str | None
) -> Validation:
    """It stores the predictions in a folder under `runs/validations`."""
    model, served = Received(bundle), Predictor(bundle, client)
    params = model.params(data, overrides, {})
    cohort, overlap = _unseen(model, params)
    as_trained = Predictor(bundle, _owner(bundle, client), calibrated=False)
    stages = {AS_TRAINED: _scored(cohort.manifest, as_trained, params)}
    settings, source = Calibration(), ""
    if stored := read_calibration(bundle.folder):
        stages[CALIBRATED] = _scored(cohort.manifest, served, params)
        settings = Calibration(**stored[2]["settings"])
        source = f"the run's own data ({stored[2]['source']})"

    files = [file_digest(file) for file in sorted(bundle.folder.iterdir()) if file.is_file()]
    name = signature(files, client, cohort.fingerprint, params.evaluate.model_dump())[:12]
    run = _Scored(
        run_id=name,
        folder=runs_folder() / "validations" / name,
        params=params,
        metrics={},
        notes=[*overlap.notes, *bundle.cautions, f"The model that answered: {served.name}."],
        fingerprint=cohort.fingerprint,
        model=bundle.folder,
    )
    left_out = overlap.rows[["path", "label", "patient", "seen"]].reset_index(drop=True)
    with writing(run.folder), staged(run.folder) as scratch:
        scratch.mkdir()
        [*stages.values()][-1].to_parquet(scratch / PREDICTIONS)
        write_csv(left_out, scratch / OVERLAP)
        shutil.rmtree(run.folder, ignore_errors=True)
    run.metrics.update(run_metrics(run.scores()))
    both = pd.concat(own.assign(Stage=stage) for stage, own in stages.items())
    return Validation(
        run, client, cohort, Calibrated(run, settings, source, {}, both, []), left_out
    )


def _unseen(model: Received, params: Params) -> tuple[Cohort, Overlap]:
    """It also refuses settings that do not fit these images, before the slow part."""
    cohort, settings = prepare_for_model(params, trains=False), params.evaluate
    rows = cohort.manifest.assign(split="external", client=cohort.manifest["site"])
    overlap = Overlap.of(rows, model, params)
    rows = rows.drop(overlap.rows.index).reset_index(drop=True)
    if rows.empty:
        raise DataError(
            "The model has seen every one of these images, or its patient, in training. Name "
            "other images. Its own test figures come from fedlens.evaluate."
        )
    if settings.unit == "patient":
        require_poolable(rows, cohort.positive, settings.pooling)
    if settings.prevalence and not cohort.positive:
        raise ParamsError("evaluate.prevalence needs a positive class, and this model has none.")
    subgroups(rows, settings.subgroups)
    return replace(cohort, manifest=rows), overlap


def _owner(bundle: Bundle, client: str | None) -> str | None:
    """A client may have only a calibration of its own."""
    return client if bundle.clients else None


def _scored(rows: pd.DataFrame, predictor: Predictor, params: Params) -> pd.DataFrame:
    bundle, adjustment = predictor.bundle, predictor.adjustment
    logits = Engine(params, len(bundle.classes), predictor.network).logits(image_refs(rows))
    rows = adjustment.applied_to(with_logits(rows, logits.numpy(), bundle.classes), bundle.classes)
    return decided(rows, bundle.classes, bundle.positive).assign(model=predictor.name)
