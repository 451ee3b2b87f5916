"""`calibrate`: a stored run's calibration and operating point, fitted anew."""

from contextlib import suppress

import pandas as pd

from fedlens.errors import StorageError
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.evaluation.deployed import DeployedCalibration, as_gathered
from fedlens.evaluation.stored_model import StoredModel, StoredPixels, missing_files
from fedlens.experiments.abstention import fit_limits
from fedlens.experiments.calibration import NO_BATCH_NORM, Fit, require_calibratable
from fedlens.experiments.private_scores import kept_noise, new_noise, simulated_release
from fedlens.experiments.recording import update_metrics
from fedlens.experiments.run import Run
from fedlens.experiments.served import Served, held_out_figures, scores_as_trained
from fedlens.experiments.tracking import update_logged_bundle
from fedlens.experiments.workspace import locked
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.held_out import SPLIT_NAMES, Model
from fedlens.models.adjustment import batch_norms, read_calibration, warm_up
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.limits import read_limits
from fedlens.privacy.held_out import HeldOutNoise
from fedlens.progress import log
from fedlens.storage.files import writing


def calibrate(run: Run, overrides: Overrides = None) -> Calibrated:
    """Fit a run's calibration and operating point anew, as `evaluate.calibration` asks.

    Training has done that already, so call this for another aim, or to try a BatchNorm warm-up.
    The run's model, predictions and metrics all change together, here and in MLflow. It also fits
    `evaluate.abstention` anew: the limits beyond which `predict` gives no answer.

    What an earlier call asked for stays, unless it is changed. Each fold of a cross-validation is
    calibrated by itself. A deployed run was calibrated at its sites, and that is returned.

    Args:
        run: What `train` or `load_run` gave.
        overrides: Keys under `evaluate`, as in `{"evaluate.calibration.sensitivity": 0.9}`.

    Returns:
        The calibration, with its `metrics` before and after.

    Examples:
        >>> import fedlens
        >>> run = fedlens.train(fedlens.example_params())
        >>> calibrated = fedlens.calibrate(run, {"evaluate.calibration.warm_up": "never"})
        >>> list(calibrated.metrics.index)
        ['as trained', 'calibrated']
    """
    if run.deployed:
        return DeployedCalibration.of(as_gathered(run, overrides))
    asked = with_settings(as_calibrated(run), overrides)
    for other in run.folds[1:]:
        _fit(with_settings(other, {"evaluate": asked.params.evaluate.model_dump()}))
        update_metrics(other, held_out_figures([other])[0])
    fit = _fit(asked)
    update_metrics(run, held_out_figures(run.folds)[0])
    _fit_limits(asked, fit)
    calibrated = Calibrated.stored(asked)
    assert calibrated
    return calibrated


def as_calibrated(run: Run) -> Run:
    """Return the run with the settings that its calibration and limits were last fitted with."""
    try:
        earlier = read_calibration(run.model_dir)
    except StorageError:
        log.warning("The stored calibration is damaged. A new one is fitted from the run's params.")
        earlier = None
    asked = {"evaluate.calibration": earlier[2]["settings"]} if earlier else {}
    with suppress(StorageError):  # Damaged limits are fitted anew too.
        if facts := read_limits(run.model_dir)[1]:
            asked["evaluate.abstention"] = facts["settings"]
    return with_settings(run, asked)


def _noise(run: Run) -> HeldOutNoise | None:
    guarantee = run.bundle.privacy
    return kept_noise(run.folder, new_noise(guarantee, run.params.seed)) if guarantee else None


def _fit_limits(run: Run, fit: Fit) -> None:
    if missing_files(run.manifest):
        log.warning("The run's images have moved, so its limits for abstaining stay as they were.")
        return
    known: dict[tuple[str | None, int], Engine] = {}

    def load(client: str | None, statistics: Arrays) -> Engine:
        if (key := (client, id(statistics) if statistics else 0)) not in known:
            known.clear()  # One at a time, since there may be many.
            known[key] = StoredModel(run, client, statistics).engine
        return known[key]

    with locked(run.folder, "run"):
        file = fit_limits(run.bundle, run.manifest, run.params, load, fit, _noise(run))
        if run.model_uri:
            update_logged_bundle(run.run_id, [file])


def _fit(run: Run) -> Fit:
    bundle, wanted, tables = run.bundle, run.params.evaluate.calibration, scores_as_trained(run)
    require_calibratable(wanted, run.manifest, bundle.target)
    if bundle.shared:
        _add_shared_scores(run, tables)
    scores = RowScores(tables, bundle.target, run.params.evaluate)
    is_scored = bundle.shared and (not bundle.clients or "shared" in tables)
    release = simulated_release(bundle.target, _noise(run))
    fit = Fit(scores, run.params, bundle.clients, is_scored, _WarmUp(run, tables), release)
    for note in fit.warnings:
        log.warning(note)
    with locked(run.folder, "run"):
        with writing(run.folder):
            files = Served(scores, fit, bundle.owner).write(run.folder)
        if run.model_uri:
            update_logged_bundle(run.run_id, files)
    return fit


def _add_shared_scores(run: Run, tables: dict[Model, pd.DataFrame]) -> None:
    """Score what runs from before 0.3.0 lack: a calibration set, and the sites' own images."""
    model: Model = "shared" if run.bundle.clients else "trained"
    known = tables.get(model, tables["trained"][:0])
    rows = run.manifest[run.manifest["split"].isin((*SPLIT_NAMES, "calibration"))]
    if len(rows := rows[~rows["image_id"].isin(known["image_id"])]):
        scored = run.bundle.target.with_scores(rows, StoredModel(run).scores(rows))
        tables[model] = pd.concat([known, scored], ignore_index=True)


class _WarmUp:
    """It adds the warmed model's scores to the tables."""

    def __init__(self, run: Run, tables: dict[Model, pd.DataFrame]) -> None:
        self._run, self._tables, self._pixels = run, tables, StoredPixels(run)
        self._has_batch_norm = bool(batch_norms(run.bundle.architecture()))

    def why_not(self, owner: str | None) -> str | None:
        run = self._run
        if not self._has_batch_norm:
            return NO_BATCH_NORM
        if run.params.evaluate.calibration.warm_up == "auto" and missing_files(run.predictions):
            return "No warm-up was tried, since the run's images have moved."
        return None

    def __call__(self, owner: str | None, split: str) -> tuple[Model, Arrays]:
        bundle, tables = self._run.bundle, self._tables
        rows = tables["shared" if owner is None and bundle.clients else "trained"]
        rows = rows[rows["split"] != "train"]
        if owner:
            rows = rows[(rows["client"] == owner) & rows["split"].isin(("val", "test"))]
        network = self._pixels.network(owner if bundle.clients else None)
        statistics = warm_up(network, self._pixels, rows[rows["split"] == split])
        scored = bundle.target.with_scores(rows, self._pixels.logits(network, rows))
        model: Model = "own_warmed" if owner else "warmed"
        tables[model] = pd.concat([tables.get(model), scored])
        return model, statistics
