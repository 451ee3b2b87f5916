"""A stored model's figures at a hospital that took no part in its run."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fedlens.data.audit.duplicates.links import duplicate_sets, find_links
from fedlens.data.cohort import Cohort, prepare_for_model
from fedlens.data.groups import same_spelling
from fedlens.data.images.scan import Sketches
from fedlens.data.images.store import image_refs
from fedlens.display.page import PAGE, REPORT
from fedlens.display.table import metric_cell
from fedlens.errors import DataError, ParamsError
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.choice import Overrides
from fedlens.evaluation.evaluation import Evaluation
from fedlens.evaluation.stored_model import StoredModel, missing_files
from fedlens.evaluation.subgroups import subgroups
from fedlens.experiments.received import ExternalModel, NewData
from fedlens.experiments.run import MANIFEST, PREDICTIONS, Run
from fedlens.experiments.served import AS_TRAINED, CALIBRATED
from fedlens.metrics.patients import require_poolable
from fedlens.metrics.tables import run_metrics
from fedlens.models.adjustment import read_calibration
from fedlens.models.bundle import DESCRIPTION, Bundle
from fedlens.models.engine import Engine
from fedlens.models.predict import Predictor
from fedlens.params import Params
from fedlens.params.evaluate import Calibration
from fedlens.storage.cache import Cache
from fedlens.storage.columns import IMAGES
from fedlens.storage.csv_files import write_csv
from fedlens.storage.files import file_digest, signature, staged, writing
from fedlens.storage.locations import runs_folder
from fedlens.storage.moves import Moves

_SEEN = ("train", "val", "calibration")
_OTHERS = "the other sites'"


@dataclass(frozen=True)
class Overlap:
    rows: pd.DataFrame
    """The images to leave out. `seen` is the model's copy, where it is not just a patient's."""
    notes: list[str]

    @classmethod
    def of(cls, rows: pd.DataFrame, model: ExternalModel, params: Params) -> "Overlap":
        found = [*_seen_by(model)]
        notes = [note for _, note in found if note]
        tables = [table for table, _ in found if table is not None]
        if not tables:
            return cls(rows[:0].assign(seen=""), notes)
        seen, links = pd.concat(tables), []
        both = pd.concat([seen.assign(site="seen"), rows.assign(site="new")], ignore_index=True)
        both["blank"] = False
        if gone := missing_files(seen):
            notes.append(
                f"{len(gone):,} of the model's images are not on this machine, so only identical "
                "files were looked for, and not resized or cropped copies of them."
            )
        if params.data.duplicates == "near":
            sketches = Sketches(params.data.image.frame, Cache(params.runtime.cache_gb))
            links = find_links(both[~both["path"].isin(gone)], sketches, across_sites=True)
        keys = duplicate_sets(both, links).tolist()
        copies = dict(zip(keys, seen["path"], strict=False))
        rows = rows.assign(seen=[copies.get(key) for key in keys[len(seen) :]])
        if IMAGES in both:
            rows["seen"] = rows["seen"].fillna(_identical_files(rows, seen))
        is_out = rows["seen"].notna().groupby(rows["group"]).transform("any")
        notes.insert(0, _finding(rows["seen"].count(), is_out.sum(), len(seen)))
        ids = (set(same_spelling(table["patient"]).dropna()) for table in (seen, rows[~is_out]))
        if shared := set.intersection(*ids):
            notes.append(
                f"{len(shared):,} patient id(s) here were also in training. If they are the same "
                "people, leave them out: they flatter the figures."
            )
        return cls(rows[is_out], notes)


def _identical_files(rows: pd.DataFrame, seen: pd.DataFrame) -> pd.Series:
    """Name a file that each case shares with a seen one. A row names only one of its images."""
    files = {one.digest: one.path for case in image_refs(seen) for one in case.images}
    shared = ((files[i.digest] for i in c.images if i.digest in files) for c in image_refs(rows))
    return pd.Series([next(paths, None) for paths in shared], rows.index)


def _seen_by(
    model: ExternalModel, whose: str = "the model's"
) -> Iterator[tuple[pd.DataFrame | None, str]]:
    """Yield the images of its run, and of any that it was adapted from, with any caveat."""
    unchecked = (
        "Not checked for images that were in training: the list of {} images is not here. Make "
        "sure by other means that no patient is in both."
    )
    if (file := model.beside(MANIFEST)) is None:
        yield None, unchecked.format(whose)
        return
    manifest = Moves.of_project().table(pd.read_parquet(file))
    yield manifest[manifest["split"].isin(_SEEN)], ""
    origin = model.run and model.run.adapted_from
    if origin and (origin / DESCRIPTION).exists():
        yield from _seen_by(ExternalModel(Bundle.open(origin)), _OTHERS)
    elif origin or not model.run:  # A real site has its own manifest, and no summary.
        yield None, unchecked.format(_OTHERS)


def _finding(copies: int, left_out: int, seen: int) -> str:
    theirs = f"the {seen:,} that trained or tuned the model"
    if not copies:
        return f"No image is a copy of one of {theirs}."
    return (
        f"{copies:,} image(s) are copies of some of {theirs}. With their patients' other images, "
        f"{left_out:,} are left out."
    )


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
        metric, size = (
            self.run.metric,
            f"{len(self.predictions):,} {'cases' if self.run.bundle.has_cases else 'images'}",
        )
        value = metric_cell(self.run.metrics, f"external/{metric.key}", digits=3)
        return f"Validation on {size}: {metric.title} {value}"


def score_elsewhere(
    bundle: Bundle, data: NewData, overrides: Overrides, client: str | None
) -> Validation:
    """Score the images, and store the predictions in a folder under `runs/validations`."""
    model, served = ExternalModel(bundle), Predictor(bundle, client)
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
    both = pd.concat(rows.assign(Stage=stage) for stage, rows in stages.items())
    return Validation(
        run, client, cohort, Calibrated(run, settings, source, {}, both, []), left_out
    )


def _unseen(model: ExternalModel, params: Params) -> tuple[Cohort, Overlap]:
    """Read the images that the model has not seen, and refuse settings that do not fit them."""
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
    subgroups(rows, settings)
    return replace(cohort, manifest=rows), overlap


def _owner(bundle: Bundle, client: str | None) -> str | None:
    """Return whose model serves a site, which may have only a calibration of its own."""
    return client if bundle.clients else None


def _scored(rows: pd.DataFrame, predictor: Predictor, params: Params) -> pd.DataFrame:
    bundle, adjustment = predictor.bundle, predictor.adjustment
    scores = Engine(params, len(bundle.classes), predictor.network).scores(rows, bundle.target)
    rows = bundle.target.calibrated(bundle.target.with_scores(rows, scores), adjustment)
    return bundle.target.decided(rows).assign(model=predictor.name)
