"""What a study adds where its cells differ in privacy: their costs, the curve and the audit."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedlens.display.plots.privacy import privacy_utility
from fedlens.display.plots.style import Chart
from fedlens.display.table import Table, metric_cell, on_synthetic
from fedlens.experiments.run import Run
from fedlens.privacy.accounts import guarantee_in_words
from fedlens.studies.cells import Cell, as_text, describe, short_names
from fedlens.studies.summary import CellRuns, metrics_in, training_seconds
from fedlens.targets.metric import metric_name

_PRIVACY_AXES = ("privacy", "variant")


def uses_privacy(finished: Mapping[Cell, CellRuns]) -> bool:
    return any(c.params.privacy.dp or c.params.privacy.secure_aggregation for c in finished)


def mechanism_table(
    name: str,
    summary: Mapping[Cell, Mapping[str, float]],
    finished: Mapping[Cell, CellRuns],
    reference_of: Mapping[Cell, Cell],
) -> Table:
    rows, runs = [], [run for cell_runs in finished.values() for run in cell_runs.runs]
    shown = metrics_in(next(iter(summary.values())))
    for cell, cell_runs in finished.items():
        weakest, costs = _weakest(cell_runs), _costs(cell_runs)
        usual = _costs(finished[reference_of[cell]]) if reference_of[cell] in finished else None
        bytes_ratio, time_ratio = (
            ("", "") if usual is None else map("{:.1f}x".format, costs / usual)
        )
        noise = weakest.metrics.get("privacy/noise_multiplier")
        rows.append(
            [
                *map(as_text, cell.labels.values()),
                guarantee_in_words(weakest.bundle.privacy),
                f"{noise:.3g}" if noise else "",
                *(metric_cell(summary[cell], metric) for metric in shown),
                bytes_ratio,
                time_ratio,
            ]
        )
    axes = [
        f"{a} asked" if a == "epsilon" else a for a in short_names([*next(iter(finished)).labels])
    ]
    columns = [*axes, "epsilon", "noise", *(metric_name(m) for m in shown), "bytes", "time"]
    deltas = sorted({run.bundle.privacy.delta for run in runs if run.bundle.privacy})
    notes = ["Bytes and time are medians over the runs, as multiples of the reference cell's."]
    if deltas:
        notes.append(
            f"Epsilon is that of one run at its least protected site, at delta "
            f"{' or '.join(map('{:g}'.format, deltas))}; noise is the least multiplier of any "
            "site. The study as a whole has no guarantee, and each run draws its own noise."
        )
    title = f"{name}: test metrics and costs by mechanism"
    title += on_synthetic(any(run.bundle.synthetic for run in runs))
    return Table(title, pd.DataFrame(rows, columns=columns), tuple(notes), most_rows=None)


def privacy_curve(
    name: str, summary: Mapping[Cell, Mapping[str, float]], finished: Mapping[Cell, CellRuns]
) -> Chart | None:
    """Draw the curve, where cells that are otherwise alike differ in their epsilon."""
    rows = []
    for cell, cell_runs in finished.items():
        others = {k: v for k, v in cell.labels.items() if k.split(".")[0] not in _PRIVACY_AXES}
        epsilon = _weakest(cell_runs).metrics.get("privacy/epsilon", np.nan)
        dp = cell.params.privacy.dp
        asked = dp and (dp.budget, dp.noise_multiplier)
        series = ", ".join(describe(others))
        rows.append({**summary[cell], "series": series, "epsilon": epsilon, "asked": asked})
    cells = pd.DataFrame(rows)
    if cells.groupby("series")["asked"].nunique().max() < 2:
        return None
    units = sorted({cell.params.privacy.dp.unit for cell in finished if cell.params.privacy.dp})
    synthetic = any(cell_runs.runs[0].bundle.synthetic for cell_runs in finished.values())
    metrics = {metric: metric_name(metric) for metric in metrics_in(cells)}
    return privacy_utility(name, cells, metrics, " or ".join(units), synthetic)


def runs_to_audit(finished: Mapping[Cell, CellRuns]) -> dict[str, Run]:
    """Return the first run without DP, and the first at the least and at the greatest epsilon."""
    first = {cell.name: cell_runs.runs[0] for cell, cell_runs in finished.items()}
    plain = [name for name, run in first.items() if not run.bundle.privacy]
    private = [name for name in first if name not in plain]
    private.sort(key=lambda name: -first[name].metrics["privacy/epsilon"])
    return {name: first[name] for name in [*plain[:1], *private[:1], *private[-1:]]}


def _weakest(cell_runs: CellRuns) -> Run:
    return max(cell_runs.runs, key=lambda run: run.metrics.get("privacy/epsilon", 0))


def _costs(cell_runs: CellRuns) -> np.ndarray:
    sent = [run.metrics["bytes/down"] + run.metrics["bytes/up"] for run in cell_runs.runs]
    # The median, since a process's first run also sets its libraries up.
    return np.median([sent, [training_seconds(run) for run in cell_runs.runs]], axis=1)
