"""A simulated run's predictions and figures, as its calibrated models serve them."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedlens.data.splits import SPLITS
from fedlens.experiments import run as stored
from fedlens.experiments.calibration import Fit
from fedlens.experiments.run import Run, joined_folds
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.held_out import SPLIT_NAMES, HeldOutScores, Model, ScoringSpec
from fedlens.metrics.intervals import named
from fedlens.metrics.tables import run_metrics, too_few_notes
from fedlens.models.adjustment import write_calibration
from fedlens.models.bundle import SHARED, model_name
from fedlens.storage.files import staged

AS_TRAINED, WARMED_UP, CALIBRATED = STAGES = ("as trained", "with warm-up", "calibrated")
OWN_FOLD = "fold/"
_SCORED_BY = "scored_by"


@dataclass(frozen=True)
class Served:
    scores: RowScores
    """As trained, and with any warm-up that was tried."""
    fit: Fit
    owner: str | None = None
    """The site whose own model the run's only one is."""

    @cached_property
    def stages(self) -> pd.DataFrame:
        """Each held-out and left-out row, once for each `Stage`."""
        plain = {owner: ScoringSpec() for owner in (None, *self.fit.views)}
        by_stage = {AS_TRAINED: plain, WARMED_UP: self.fit.warmed, CALIBRATED: self.fit.views}
        parts = [
            self._rows(owner, view).assign(Stage=stage)
            for stage, views in by_stage.items()
            for owner, view in views.items()
        ]
        return pd.concat(parts)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        rows = self.stages[self.stages["Stage"] == CALIBRATED].drop(columns="Stage")
        return _held_out(rows)

    @property
    def shared_predictions(self) -> pd.DataFrame | None:
        """The shared model on all held-out images, where another model serves some of them."""
        if None not in self.fit.views or len(self.fit.views) == 1:
            return None
        view = self.fit.views[None]
        return _held_out(self.scores.viewed(self.scores.tables[view.model], view)).assign(
            model=SHARED
        )

    def write(self, folder: Path) -> list[Path]:
        """Store all this in a run's folder, and return the files of its bundle that changed."""
        name, tables = uuid.uuid4().hex[:12], self.scores.tables
        as_trained = (
            tables[m].assign(**{_SCORED_BY: m}) for m in ("trained", "shared") if m in tables
        )
        _write(pd.concat(as_trained), folder / stored.SCORES)
        _write(self.stages.reset_index(drop=True), kept := folder / stages_file(name))
        # The description names the files that belong to it, so they come before it.
        files = write_calibration(
            folder / stored.MODEL, name, self.fit.adjustments, self.fit.facts()
        )
        _write(self.predictions, folder / stored.PREDICTIONS)
        if (shared := self.shared_predictions) is None:
            (folder / stored.SHARED_PREDICTIONS).unlink(missing_ok=True)
        else:
            _write(shared, folder / stored.SHARED_PREDICTIONS)
        for older in set(folder.glob(stages_file("*"))) - {kept}:
            older.unlink()
        return files

    def _rows(self, owner: str | None, view: ScoringSpec) -> pd.DataFrame:
        """Return the rows that this owner's model serves, as the view reads them."""
        rows = self.scores.tables[view.model].query("split != 'calibration'")
        sites = [owner] if owner else [*filter(None, self.fit.views)]
        has_own = rows["client"].isin(sites) & rows["split"].isin(SPLITS)
        served = self.scores.viewed(rows[has_own if owner else ~has_own], view)
        return served.assign(model=model_name(owner or self.owner))


def scores_as_trained(run: Run) -> dict[Model, pd.DataFrame]:
    """Read a run's scores before calibration. Before 0.3.0, those were its predictions."""
    if not (run.folder / stored.SCORES).exists():
        return {"trained": run.predictions}
    by_model = run.table(stored.SCORES).groupby(_SCORED_BY)
    return {model: rows.drop(columns=_SCORED_BY) for model, rows in by_model}


class _AsTrained(Run):
    @cached_property
    def predictions(self) -> pd.DataFrame:
        return _held_out(scores_as_trained(self)["trained"])


def as_trained(run: Run) -> Run:
    """Return the run with the predictions and metrics of its model before calibration."""
    if not (run.folder / stored.SCORES).exists():
        return run
    plain = _AsTrained(**{one.name: getattr(run, one.name) for one in fields(run) if one.init})
    return replace(plain, metrics=run.metrics | run_metrics(plain.scores()))


def stages_file(name: str) -> str:
    return f"calibration-{name}.parquet"


def served_metrics(scores: HeldOutScores, shared: HeldOutScores | None) -> dict[str, float]:
    """Return the metrics of what serves the sites and, under `shared/`, of the model for others."""
    metrics = run_metrics(scores)
    if shared and shared.holding("test"):
        pooled = shared.pooled("test", shared.by_unit)
        figures = named(pooled.headline | pooled.estimates)
        metrics |= {f"{SHARED}/test/{key}": value for key, value in figures.items()}
        for site, values in shared.own_values("test", shared.by_unit).items():
            metrics |= {f"{SHARED}/site/{site}/test/{key}": value for key, value in values.items()}
    return metrics


def held_out_figures(folds: Sequence[Run]) -> tuple[dict[str, float], list[str]]:
    """Return the first run's metrics and notes. The test figures cover all the folds."""
    scores, shared = _joined_scores(folds)
    metrics, notes = served_metrics(scores, shared), scores.notes + too_few_notes(scores)
    if len(folds) > 1:
        own = served_metrics(*_joined_scores(folds[:1]))
        metrics |= {OWN_FOLD + key: v for key, v in own.items() if key.split("/")[-2] == "test"}
        notes.append(
            f"The test figures cover all {len(folds)} folds. The stored model, the validation "
            f"figures and the metrics under {OWN_FOLD} are those of the first."
        )
    return metrics, notes


def _joined_scores(folds: Sequence[Run]) -> tuple[RowScores, RowScores | None]:
    def of(tables: Mapping[Run, pd.DataFrame]) -> RowScores:
        rows = joined_folds([run.with_fold(table) for run, table in tables.items()])
        bundle, settings = folds[0].bundle, folds[0].params.evaluate
        return RowScores({"trained": rows}, bundle.target, settings)

    shared = {run: table for run in folds if (table := run.shared_predictions) is not None}
    return of({run: run.predictions for run in folds}), of(shared) if folds[0] in shared else None


def _held_out(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["split"].isin(SPLIT_NAMES)].sort_index().reset_index(drop=True)


def _write(table: pd.DataFrame, path: Path) -> None:
    with staged(path) as scratch:
        table.to_parquet(scratch)
