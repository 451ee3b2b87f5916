"""Figures that compare parts of the held-out data. They hold aggregates only."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedlens.plots.style import INK, Chart, chart, colour, short

_MOST_ROWS = 40


def forest(
    title: str,
    scores: pd.DataFrame,
    pooled: pd.DataFrame,
    metrics: Mapping[str, str],
    synthetic: bool,
) -> Chart:
    """A row for each `name` in `scores`, against a dotted line at the pooled value."""
    names = scores["name"].unique()[:_MOST_ROWS]
    title += f", first {_MOST_ROWS}" * (scores["name"].nunique() > _MOST_ROWS)
    with chart(title, synthetic, 10, 1.3 + 0.3 * len(names)) as figure:
        panels = figure.subplots(1, len(metrics), sharey=True)
        for axes, (metric, label) in zip(panels, metrics.items(), strict=True):
            own = (
                scores[scores["metric"] == metric]
                .drop_duplicates("name")
                .set_index("name")
                .loc[names]
            )
            places = np.arange(len(names))
            axes.axvline(
                pooled.loc[pooled["metric"] == metric, "value"].item(), c=INK, ls=":", lw=1
            )
            axes.hlines(places, own["low"], own["high"], color=colour(0))
            axes.plot(own["value"], places, "o", c=colour(0), ms=5)
            for place in places[own["value"].isna()]:
                axes.text(0.02, place, "undefined", va="center", color="#666666", fontsize=8)
            axes.set(xlabel=label, xlim=(-0.03, 1.03))
        panels[0].set_yticks(range(len(names)), [short(name, 34) for name in names])
        panels[0].set_ylim(len(names) - 0.5, -0.5)
    return figure


def cross_site(table: pd.DataFrame, synthetic: bool) -> Chart:
    models, sites = table["model"].unique(), table["site"].unique()
    aucs = table.pivot(index="model", columns="site", values="auc").reindex(models, columns=sites)
    size = (max(6.2, 2.6 + 0.62 * len(sites)), 1.9 + 0.38 * len(models))
    with chart("AUC of each site's own model on each site", synthetic, *size) as figure:
        axes = figure.subplots()
        axes.imshow(aucs, cmap="Blues", vmin=0.5, vmax=1, aspect="auto")
        for (row, column), auc in np.ndenumerate(aucs.to_numpy(float)):
            text, tone = "undef." if np.isnan(auc) else f"{auc:.2f}", "white" if auc > 0.8 else INK
            weight = "bold" if models[row] == f"{sites[column]} alone" else "normal"
            axes.text(column, row, text, ha="center", va="center", color=tone, weight=weight)
        axes.set_xticks(range(len(sites)), [short(s, 20) for s in sites], rotation=30, ha="right")
        axes.set_yticks(range(len(models)), [short(model, 28) for model in models])
        axes.set(xlabel="Scored on (bold: its own site)", ylabel="Model")
    return figure
