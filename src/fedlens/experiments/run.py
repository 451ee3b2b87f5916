"""A finished run, as it is stored in `runs/<run id>/`."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException
from torch import Tensor

from fedlens.display.result import Result
from fedlens.errors import StaysAtSites, StorageError
from fedlens.experiments.auto import Choice
from fedlens.experiments.store import open_store, store_errors
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.held_out import SPLIT_NAMES
from fedlens.metrics.intervals import FOLD
from fedlens.metrics.patients import by_unit
from fedlens.metrics.within_site import WITHIN_SITES
from fedlens.models.bundle import Bundle
from fedlens.params import Params
from fedlens.params.evaluate import Evaluate
from fedlens.params.target import DEFAULT_METRICS
from fedlens.storage import migrations
from fedlens.storage.files import read_document, read_entry, reading, staged, write_document
from fedlens.storage.locations import runs_folder, tracking_uri
from fedlens.storage.moves import Moves, repoint_store
from fedlens.storage.run_index import BASELINES, FORMAT_VERSION, HISTORY, SUMMARY, resolve_run
from fedlens.targets.metric import Criterion

DEPLOYED_TAG = "fedlens.deployed"
MANIFEST = "manifest.parquet"
PREDICTIONS = "predictions.parquet"
SHARED_PREDICTIONS = "shared-predictions.parquet"
SCORES = "scores.parquet"
"""Before calibration, with the left-out scores of training images."""
LEDGERS = "ledgers.json"
EVIDENCE = "evidence.json"
MODEL = "model"
ORIGIN = "origin.json"
BASELINE_ROLES = {"standalone": "alone", "centralized": "pooled"}
SUMS = "sums.safetensors"
"""As sensitive as the sites' replies, so it is in neither the bundle nor MLflow."""
TRAINED_HEAD = "trained-head.safetensors"
"""The shared head with its features' mean and scale. Like the manifest, it tells who trained."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Run(Result):
    """A finished run.

    Attributes:
        run_id: In MLflow, and the name of `folder`.
        name, finished: Its name in MLflow, and when it was stored. Runs of 0.1.0 have neither.
        params: What it was trained with. After `auto`, they hold its choices.
        chosen, auto: After `auto`, the keys that it settled on, and its reasons.
        metrics: Of the model as it is served: `test/auc`, `test/auc_low`, `site/<client>/test/auc`
            and so on. Where sites have their own models, the shared one's are under `shared/`.
        notes: What a reader of the metrics should know.
        history: One row for each round.
        manifest, predictions: One row for each case, and for each held-out one with `p_<class>`,
            its `prediction` and the `model` that gave it, as `predict` would.
        shared_predictions: Where sites have their own models, the same by the shared one.
        folds, out_of_fold: Under cross-validation, each fold's run, and all their test rows.
        model_dir, bundle: The saved model's folder, and its description.
        model_uri: What `mlflow.pyfunc.load_model` opens.
        fingerprint: Of its data.
        auxiliary: Whether it was trained as a baseline, or as part of a study.
        secure: Whether its sums used secure aggregation.
        deployed: Whether real sites trained it. They keep its manifest and predictions.
        adapted_from: After `adapt`, the folder of the model that it began with.
    """

    run_id: str
    folder: Path
    params: Params
    metrics: dict[str, float]
    notes: list[str]
    fingerprint: str
    model_uri: str = ""
    auxiliary: bool = False
    secure: bool = False
    deployed: bool = False
    auto: Choice | None = None
    name: str = ""
    finished: str = ""
    moves: Moves = field(default_factory=Moves.of_project)
    _predictions: dict[int, pd.DataFrame] = field(default_factory=dict, init=False)

    @property
    def chosen(self) -> dict[str, Any]:
        """What `auto` settled on, by dotted key. As overrides, they repeat the run without it."""
        return self.auto.with_results(self.metrics, self.params) if self.auto else {}

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row for each round."""
        return self.table(HISTORY)

    @cached_property
    def manifest(self) -> pd.DataFrame:
        return self.table(MANIFEST)

    @property
    def predictions(self) -> pd.DataFrame:
        """The manifest's held-out rows, with `p_<class>`, the `prediction` and the `model`."""
        file = self.folder / PREDICTIONS  # `calibrate` replaces it.
        written = file.stat().st_mtime_ns if file.exists() else 0
        if written not in self._predictions:
            self._predictions[written] = self.table(PREDICTIONS)
        return self._predictions[written]

    @property
    def shared_predictions(self) -> pd.DataFrame | None:
        exists = (self.folder / SHARED_PREDICTIONS).exists()
        return self.table(SHARED_PREDICTIONS) if exists else None

    @property
    def metric(self) -> Criterion:
        """What its gains are in."""
        return self.bundle.target.criterion(self.params.evaluate)

    @property
    def unit(self) -> str:
        """What its metrics count."""
        return "case" if self.bundle.has_cases else self.params.evaluate.unit

    def scored(self, settings: Evaluate | None = None) -> pd.DataFrame:
        """Return the predictions by `evaluate.unit`."""
        bundle, rows = self.bundle, self.with_fold(self.predictions)
        return by_unit(rows, bundle.target, settings or self.params.evaluate)

    def with_fold(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Mark rows with the run's fold, so that an AUC compares only cases of one model."""
        split = self.params.data.split
        return rows.assign(**{FOLD: split.fold}) if split.folds else rows

    @property
    def role(self) -> str:
        return BASELINE_ROLES.get(self.params.train.strategy, "federated")

    @property
    def companions(self) -> dict[str, str]:
        """The ids of its stored baselines and other folds, by role and fold."""
        file = self.folder / BASELINES
        ids = read_entry(file, FORMAT_VERSION, "runs", dict) if file.exists() else {}
        return {key: one for key, one in ids.items() if (self.folder.parent / one).exists()}

    @property
    def folds(self) -> list["Run"]:
        """The runs of all folds, this one first. Until all are stored, it is the only one."""
        split, known = self.params.data.split, self.companions
        keys = [f"{self.role} {fold}" for fold in range(split.folds or 0) if fold != split.fold]
        if not known.keys() >= set(keys):
            return [self]
        return [self, *(read_run(self.folder.parent / known[key]) for key in keys)]

    @property
    def out_of_fold(self) -> pd.DataFrame:
        """The predictions, with the test rows of any other folds."""
        return joined_folds([run.with_fold(run.predictions) for run in self.folds])

    def scores(self) -> RowScores:
        """Return the predictions, as every table of metrics reads them."""
        bundle, settings = self.bundle, self.params.evaluate
        return RowScores({"trained": self.out_of_fold}, bundle.target, settings)

    @property
    def model_dir(self) -> Path:
        return self.folder / MODEL

    @property
    def adapted_from(self) -> Path | None:
        if not (file := self.folder / ORIGIN).exists():
            return None
        return Path(self.moves.path(read_entry(file, FORMAT_VERSION, "path", str)))

    @cached_property
    def bundle(self) -> Bundle:
        return Bundle.open(self.model_dir)

    def state_dict(self, client: str | None = None) -> dict[str, Tensor]:
        """Return the kept model's tensors by name. Name the `client` where each has its own."""
        return self.bundle.state_dict(client)

    def table(self, name: str) -> pd.DataFrame:
        if self.deployed and name != HISTORY:
            raise StaysAtSites(
                f"Run {self.run_id} was deployed, so its images, manifest and predictions are at "
                "the sites. fedlens.evaluate(run).metrics has the figures that they sent."
            )
        try:
            return self.moves.table(pd.read_parquet(self.folder / name))
        except (OSError, ValueError) as error:
            raise StorageError(
                f"{self.folder / name} is missing or damaged. Manifests and predictions are not "
                "in MLflow: copy the run's folder from the machine that trained it."
            ) from error

    def __fspath__(self) -> str:
        return str(self.folder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.run_id == self.run_id

    def __hash__(self) -> int:
        return hash(self.run_id)

    def __repr__(self) -> str:
        what = f"{self.params.train.label} on {self.params.model.label}"
        usual = DEFAULT_METRICS[self.params.data.target.kind]
        names = (self.params.evaluate.metric, *[WITHIN_SITES] * (usual == "auc"), usual)
        keys = (f"{split}/{name}" for split in SPLIT_NAMES for name in names)
        key = next(filter(self.metrics.__contains__, keys), None)
        return f"Run({self.run_id!r}: {what}{f', {key} {self.metrics[key]:.3f}' if key else ''})"


def joined_folds(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the first one's rows, and the others' test rows."""
    first, *others = tables
    return pd.concat([first, *(t[t["split"] == "test"] for t in others)], ignore_index=bool(others))


def write_summary(run: Run, path: Path, params: dict[str, Any]) -> None:
    content = {
        "params": params,
        "metrics": {key: None if math.isnan(v) else v for key, v in run.metrics.items()},
        "notes": run.notes,
        "fingerprint": run.fingerprint,
        "model_uri": run.model_uri,
        "auxiliary": run.auxiliary,
        "secure": run.secure,
        "deployed": run.deployed,
        "name": run.name,
        "finished": run.finished,
    }
    if run.auto:
        content["auto"] = run.auto.model_dump(mode="json")
    if run.params.privacy.dp:
        content["dp_defaults"] = run.params.dp_defaults
    write_document(path, FORMAT_VERSION, content)


def load_run(run_id: str) -> Run:
    """Open a run from `runs/` or, without its per-image tables, from MLflow.

    Args:
        run_id: Its id, the start of that, its name, or `newest`. `list_runs` has them.

    Returns:
        The run, as `train` gave it.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> fedlens.load_run(run.run_id).predictions.equals(run.predictions)
        True
    """
    folder = runs_folder() / (run_id := resolve_run(run_id))
    if not folder.exists():
        _download(run_id, folder)
    return read_run(folder)


def read_run(folder: Path) -> Run:
    content = read_document(folder / SUMMARY, FORMAT_VERSION)
    moves = Moves.of_project()
    if moves.former:
        with suppress(StorageError):  # A project that cannot be written can still be read.
            repoint_store()
    with reading(folder / SUMMARY):
        return _from_summary(folder, migrations.run_summary(content), moves)


def _from_summary(folder: Path, content: dict[str, Any], moves: Moves) -> Run:
    return Run(
        run_id=folder.name,
        folder=folder,
        params=Params.stored(moves.tree(content["params"]), content["dp_defaults"]),
        metrics={key: math.nan if v is None else float(v) for key, v in content["metrics"].items()},
        notes=list(content["notes"]),
        fingerprint=content["fingerprint"],
        model_uri=moves.uri(content["model_uri"]),
        auxiliary=content["auxiliary"],
        secure=content["secure"],
        deployed=content["deployed"],
        auto=Choice.model_validate(content["auto"]) if content["auto"] else None,
        name=content["name"],
        finished=content["finished"],
        moves=moves,
    )


def _download(run_id: str, folder: Path) -> None:
    with open_store() as client:
        try:
            run = client.get_run(run_id)
        except MlflowException as error:
            raise StorageError(
                f"Run {run_id} is neither in {folder.parent} nor in MLflow. Work in the folder "
                "where it was trained, or set MLFLOW_TRACKING_URI."
            ) from error
    if run.info.status != "FINISHED":
        raise StorageError(f"Run {run_id} is {run.info.status}, and has no result. Train again.")
    if not (run.outputs and run.outputs.model_outputs):
        raise StorageError(
            f"MLflow has no model of run {run_id}. Copy the run's folder into {folder.parent} from "
            "the machine that trained it."
        )
    with staged(folder) as scratch, store_errors():
        scratch.mkdir()
        for name in (SUMMARY, HISTORY, *([EVIDENCE] if DEPLOYED_TAG in run.data.tags else [])):
            client.download_artifacts(run_id, name, str(scratch))
        with tempfile.TemporaryDirectory(dir=scratch) as downloads:
            # By its place: MLflow would look a model's id up in its default store, and not ours.
            place = client.get_logged_model(run.outputs.model_outputs[0].model_id).artifact_location
            bundle = download_artifacts(
                f"{place}/bundle", dst_path=downloads, tracking_uri=tracking_uri()
            )
            Path(bundle).rename(scratch / MODEL)
