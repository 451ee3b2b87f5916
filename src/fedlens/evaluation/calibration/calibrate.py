"""`calibrate`, and a simulated run's models as the fit needs them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from fedlens.data.splits import SPLITS
from fedlens.errors import DataError, ParamsError, StorageError
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.evaluation.calibration.fitting import Fit, Models
from fedlens.evaluation.calibration.summary import AS_TRAINED, CALIBRATED, WARMED_UP
from fedlens.evaluation.choice import Overrides, with_settings
from fedlens.evaluation.deployed import DeployedCalibration, as_gathered
from fedlens.evaluation.stored_model import StoredModel, StoredPixels, missing_files
from fedlens.experiments.abstention import fit_limits
from fedlens.experiments.run import Run
from fedlens.experiments.tracking import update_logged_bundle
from fedlens.experiments.workspace import locked
from fedlens.metrics.from_rows import RowScores, with_logits
from fedlens.metrics.held_out import Model
from fedlens.models.adjustment import Adjustments, read_calibration, warm_up
from fedlens.models.checkpoint import Arrays
from fedlens.models.engine import Engine
from fedlens.models.limits import read_limits
from fedlens.progress import log


def calibrate(run: Run, overrides: Overrides = None) -> Calibrated:
    """Fit `evaluate.calibration`, and store it in the run's bundle, in place of any earlier one.

    It also fits `evaluate.abstention` anew: the limits beyond which `predict` gives no answer.
    What the earlier one was asked for stays, so that a plain second call drops no threshold.
    Each fold of a cross-validation is calibrated by itself. A deployed run was calibrated at its
    sites, and that is returned.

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
    try:
        earlier = read_calibration(run.model_dir)
    except StorageError:
        log.warning("The stored calibration is damaged. A new one is fitted from the run's params.")
        earlier = None
    asked = {"evaluate.calibration": earlier[2]["settings"]} if earlier else {}
    with suppress(StorageError):  # Damaged limits are fitted anew too.
        if facts := read_limits(run.model_dir)[1]:
            asked["evaluate.abstention"] = facts["settings"]
    run = with_settings(with_settings(run, asked), overrides)
    for other in run.folds[1:]:
        _fit(with_settings(other, {"evaluate": run.params.evaluate.model_dump()}))
    calibrated = _fit(run)
    _fit_limits(run, calibrated.adjustments)
    return calibrated.with_other_folds()


def _fit_limits(run: Run, adjustments: Adjustments) -> None:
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
        file = fit_limits(run.bundle, run.manifest, run.params, load, adjustments)
        if run.model_uri:
            update_logged_bundle(run.run_id, [file])


def _fit(run: Run) -> Calibrated:
    wanted, models = run.params.evaluate.calibration, _StoredModels(run)
    fit = Fit(models, wanted)
    adjustments = fit.adjustments
    if wanted.scope == "site" and not models.personal:  # So that `predict` knows each by name.
        sites = run.predictions.loc[run.predictions["split"] != "external", "client"].unique()
        adjustments |= {site: adjustments[None] for site in sites if site not in adjustments}
    calibrated = Calibrated(run, wanted, fit.source, adjustments, models.stages(fit), fit.notes)
    calibrated.store()
    return calibrated


class _StoredModels(Models):
    may_withhold = False
    scores: RowScores

    def __init__(self, run: Run) -> None:
        self._run, self._wanted = run, run.params.evaluate.calibration
        self.bundle, self.scores = run.bundle, run.scores()
        self.personal, self.shared = run.bundle.clients, run.bundle.shared
        self._set, self._pixels = run.manifest.query("split == 'calibration'"), StoredPixels(run)
        self._tables: dict[str | None, dict[Model, pd.DataFrame]] = {}
        if self._wanted.data == "calibration" and not len(self._set):
            raise DataError(
                "evaluate.calibration.data is calibration, and this run has no such set. Train "
                "with a source whose role is calibration, or use val."
            )
        if self._wanted.sensitivity and run.bundle.positive is None:
            raise ParamsError(
                "evaluate.calibration.sensitivity needs a positive class. Train with data.positive."
            )

    def why_no_warm_up(self) -> str | None:
        if self._wanted.warm_up == "auto" and missing_files(self._run.predictions):
            return "No warm-up was tried, since the run's images have moved."
        return None

    def scores_of(self, owner: str | None, with_set: bool) -> RowScores:
        if owner not in self._tables:
            self._tables[owner] = {"trained": self._as_trained(owner, with_set)}
        return replace(self.scores, tables=self._tables[owner])

    def warm_up(self, owner: str | None, split: str) -> tuple[Model, Arrays]:
        network, rows = self._pixels.network(self._client(owner)), self._tables[owner]["trained"]
        statistics = warm_up(network, self._pixels, rows[rows["split"] == split])
        logits = self._pixels.logits(network, rows)
        self._tables[owner]["warmed"] = with_logits(rows, logits, self.bundle.classes)
        return "warmed", statistics

    def stages(self, fit: Fit) -> pd.DataFrame:
        """The run's predictions once for each `Stage`."""
        stages, sites = [self._run.predictions.assign(Stage=AS_TRAINED)], [*filter(None, fit.views)]
        for owner in fit.views:
            for stage, views in ((WARMED_UP, fit.warmed), (CALIBRATED, fit.views)):
                if view := views.get(owner):
                    rows = self._tables[owner][view.model].query("split != 'calibration'")
                    served = rows if owner else rows[~_belongs_to(rows, sites)]
                    stages.append(self.scores.viewed(served, view).assign(Stage=stage))
        return pd.concat(stages)

    def _client(self, owner: str | None) -> str | None:
        """Whose weights serve the owner."""
        return owner if self.personal else None

    def _as_trained(self, owner: str | None, with_set: bool) -> pd.DataFrame:
        """Stored probabilities serve where this model made them, so most runs need no image."""
        rows, client = self._run.predictions, self._client(owner)
        rows = rows[_belongs_to(rows, [owner])] if owner else rows
        by_others = _belongs_to(rows, [] if owner else self.personal)
        new = pd.concat([rows[by_others].query("split == 'val'"), *[self._set] * with_set])
        if not len(new):
            return rows[~by_others]
        logits = StoredModel(self._run, client).logits(new)
        return pd.concat([rows[~by_others], with_logits(new, logits, self.bundle.classes)])


def _belongs_to(rows: pd.DataFrame, sites: Sequence[str]) -> pd.Series:
    return rows["client"].isin(sites) & rows["split"].isin(SPLITS)
