"""Figures that compare sites, subgroups, models and stages of calibration. Aggregates only."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from fedlens.display.plots.style import INK, Chart, chart, colour, legend, say_empty, short

_MOST_ROWS = 40

_MOST_SITES = 21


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


def reliability_diagrams(stages: Mapping[str, pd.DataFrame], of: str, synthetic: bool) -> Chart:
    """`stages` has each one's bins, under its title. `of` says what the probability is of."""
    with chart("Reliability", synthetic, max(6.2, 3.3 * len(stages)), 4.3) as figure:
        grid = figure.subplots(
            2, len(stages), sharex=True, sharey="row", height_ratios=(4, 1), squeeze=False
        )
        for index, (title, bins) in enumerate(stages.items()):
            curve, counts = grid[:, index]
            hits = (bins["true"] * bins["count"]).round()
            # Jeffreys' interval, which stays wide in a bin of one or two images.
            low, high = stats.beta.interval(0.95, hits + 0.5, bins["count"] - hits + 0.5)
            curve.plot([0, 1], [0, 1], c=INK, ls=":", lw=1)
            curve.vlines(bins["said"], low, high, color=colour(index), alpha=0.45)
            curve.plot(bins["said"], bins["true"], "o-", c=colour(index), ms=4)
            curve.set(title=title, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
            counts.bar((bins.index + 0.5) / 10, bins["count"], 0.09, color=colour(index))
            counts.set_xlabel(f"Probability of {short(of, 22)}")
        grid[0, 0].set_ylabel("Share that came true")
        grid[1, 0].set_ylabel("Images")
    return figure


def site_comparison(table: pd.DataFrame, roles: Sequence[str], synthetic: bool) -> Chart:
    title = "Test AUC with 95% intervals"
    if len(table) > _MOST_SITES:
        title += f", first {_MOST_SITES - 1} sites"
        table = pd.concat([table.head(_MOST_SITES - 1), table.tail(1)])
    table = table.reset_index(drop=True)
    models = [(role, table[_with_ends(role)]) for role in roles if role in table]
    with chart(title, synthetic, 7, 1.5 + 0.55 * len(table)) as figure:
        _draw(figure, table["site"].tolist(), models, "AUC (0.5 is chance)", chance=True)
    return figure


def cells_at_sites(name: str, rows: pd.DataFrame, key: str, metric: str, synthetic: bool) -> Chart:
    sites = rows["site"].unique().tolist()
    cells = rows.set_axis(rows["site"].map(sites.index)).groupby("cell", sort=False)
    models = [(short(str(cell), 40), own[_with_ends(key)]) for cell, own in cells]
    height = 1.3 + len(sites) * (0.25 + 0.14 * len(models))
    with chart(f"{short(name, 40)}: at each site", synthetic, 7, height) as figure:
        _draw(figure, sites, models, f"Test {metric}, with 95% interval", chance=key == "auc")
    return figure


def _with_ends(column: str) -> list[str]:
    return [column, f"{column}_low", f"{column}_high"]


def _draw(
    figure: Chart,
    sites: Sequence[str],
    models: Sequence[tuple[str, pd.DataFrame]],
    label: str,
    chance: bool,
) -> None:
    """Each model's table has a value and its interval's ends, by the site's place in `sites`."""
    axes, entries = figure.subplots(), []
    for index, (name, own) in enumerate(models):
        value, low, high = own.to_numpy(float).T
        places = own.index + 0.7 * ((index + 0.5) / len(models) - 0.5)
        axes.hlines(places, low, high, color=colour(index))
        (points,) = axes.plot(value, places, "osD^vPX*"[index], c=colour(index))
        entries.append((points, name))
    if chance:
        axes.axvline(0.5, c="#BBBBBB", ls=":")
    axes.set_yticks(range(len(sites)), [short(site) for site in sites])
    axes.set(xlabel=label, ylim=(len(sites) - 0.5, -0.5))
    if entries:
        legend(figure, entries, columns=max(1, 77 // (max(len(name) for name, _ in models) + 8)))
    else:
        say_empty(axes, "There are no test images")
