"""A finished ablation, and its tables and figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from fedlens.display.plots import study as plots
from fedlens.display.plots.evaluation import cells_at_sites
from fedlens.display.plots.style import COLOURS, Chart
from fedlens.display.table import Table
from fedlens.experiments.run import Run
from fedlens.params import Params
from fedlens.params.studies import Ablation
from fedlens.studies import privacy, tables
from fedlens.studies.cells import Cell, references
from fedlens.studies.summary import CellRuns, rank, summarize, summarize_sites
from fedlens.targets.metric import metric_name


@dataclass(frozen=True, repr=False)
class Study:
    """A finished ablation.

    Attributes:
        results: One row for each run: its axes, seed, `run_id`, `error` and metrics.
        summary, sites: One row for each cell, and for each site and cell, with intervals.
        winner: The best run on validation data; None if nothing is ranked, or on a tie.
        failures: The name of each run that failed, to the reason.
        tables, charts: What is saved in `folder`.
        run_id: Of the parent run in MLflow.
    """

    params: Params
    run_id: str
    folder: Path
    results: pd.DataFrame
    failures: dict[str, str]
    cells: Mapping[Cell, CellRuns | None]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each cell."""
        return summarize(self.settings, self.finished, self._references)

    @cached_property
    def sites(self) -> pd.DataFrame:
        """One row for each site and cell, where there are 2 to 12 sites."""
        return summarize_sites(self.settings, self.finished, self._references)

    @cached_property
    def winner(self) -> Run | None:
        """The best run of the best cell, both on validation data. None if that place is tied."""
        metric = self.settings.metric
        first = [cell for cell, place in rank(metric, self.finished).items() if place == 1]
        images = [self.finished[cell].validation_images for cell in first]
        if not first or images.count(images[0]) > 1:
            return None
        runs = self.finished[first[0]].runs
        sign = self.finished[first[0]].criterion(metric).sign
        return max(
            runs, key=lambda run: (sign * run.metrics[f"val/{metric}"], -run.metrics["val/loss"])
        )

    @cached_property
    def tables(self) -> dict[str, Table]:
        runs = [run for cell_runs in self.finished.values() for run in cell_runs.runs]
        axes = list(next(iter(self.cells)).labels)
        settings = self.settings
        by_name = tables.study_tables(settings, axes, self.summary, self.results, runs)
        if len(self.sites):
            by_name["sites"] = tables.site_table(settings, axes, self.sites, self._synthetic)
        if privacy.uses_privacy(self.finished):
            by_name["privacy"] = privacy.mechanism_table(
                settings.name, self._metrics, self.finished, self._references
            )
        return by_name

    @cached_property
    def charts(self) -> dict[str, Chart]:
        if not (finished := self.finished):
            return {}
        settings, names = self.settings, [cell.name for cell in self.cells]
        synthetic = self._synthetic
        title, metric = settings.name, metric_name(settings.metric)
        summary = self.summary.set_axis(names)
        charts = {
            "comparison": plots.cell_comparison(
                title, summary, settings.metric, metric, settings.margin, synthetic
            )
        }
        if len(finished) <= len(COLOURS):
            curves = {
                cell.name: plots.Curves(
                    [run.history for run in cell_runs.runs],
                    [*cell_runs.scored.values()],
                    cell_runs.target,
                )
                for cell, cell_runs in finished.items()
            }
            charts["curves"] = plots.cell_curves(title, curves, settings.metric, metric, synthetic)
            if len(self.sites):
                charts["sites"] = cells_at_sites(
                    title, self.sites, settings.metric, metric, synthetic
                )
        if curve := privacy.privacy_curve(title, self._metrics, finished):
            charts["privacy"] = curve
        return charts

    @cached_property
    def settings(self) -> Ablation:
        """The `ablation` section, with a metric of the user's own under its name."""
        settings, first = self.params.ablation, next(iter(self.finished.values()), None)
        key = first.criterion(settings.metric).key if first else settings.metric
        return settings.model_copy(update={"metric": key})

    @property
    def _references(self) -> dict[Cell, Cell]:
        return references(self.params, [*self.cells])

    @property
    def _synthetic(self) -> bool:
        return any(cell_runs.runs[0].bundle.synthetic for cell_runs in self.finished.values())

    @property
    def _metrics(self) -> dict[Cell, dict[str, float]]:
        return dict(zip(self.cells, self.summary.to_dict("records"), strict=True))

    @property
    def finished(self) -> dict[Cell, CellRuns]:
        return {cell: cell_runs for cell, cell_runs in self.cells.items() if cell_runs}

    def __repr__(self) -> str:
        return repr(self.tables["comparison"])

    def _repr_html_(self) -> str:
        return self.tables["comparison"]._repr_html_()
