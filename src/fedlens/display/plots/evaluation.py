"""Figures that compare sites, subgroups, models and stages of calibration. Aggregates only."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from scipy import stats

from fedlens.display.plots.style import (
    COLUMN,
    INK,
    PAGE_WIDTH,
    Chart,
    bar,
    chart,
    colour,
    folded,
    legend,
    line,
    marker,
    say_empty,
    short,
)
from fedlens.targets.metric import METRIC_NAMES, Criterion

_MOST_ROWS = 40

_MOST_SITES = 21


def forest(
    title: str,
    scores: pd.DataFrame,
    pooled: pd.DataFrame,
    metrics: Mapping[str, str],
    synthetic: bool,
) -> Chart:
    """Draw a row for each `name` in `scores`, against a dotted line at the pooled value."""
    names = scores["name"].unique()[:_MOST_ROWS]
    if scores["name"].nunique() > _MOST_ROWS:
        title += f", first {_MOST_ROWS}"
    height = 0.5 + len(metrics) * (0.5 + 0.26 * len(names))
    with chart(title, synthetic, COLUMN, height) as figure:
        panels = figure.subplots(len(metrics), 1, squeeze=False)[:, 0]
        for axes, (metric, label) in zip(panels, metrics.items(), strict=True):
            rows = (
                scores[scores["metric"] == metric]
                .drop_duplicates("name")
                .set_index("name")
                .loc[names]
            )
            places = np.arange(len(names))
            axes.axvline(
                pooled.loc[pooled["metric"] == metric, "value"].item(), c=INK, ls=":", lw=1
            )
            axes.hlines(places, rows["low"], rows["high"], color=colour(0))
            axes.plot(rows["value"], places, "o", c=colour(0), ms=5)
            for place in places[rows["value"].isna()]:
                grey, where = {"color": "#666666", "fontsize": 8}, axes.get_yaxis_transform()
                axes.text(0.04, place, "undefined", va="center", transform=where, **grey)
            axes.set_yticks(places, [*map(folded, names)])
            axes.set_xlabel(_capital(label))
            if metric in METRIC_NAMES and Criterion.built_in(metric).limits == (0, 1):
                axes.set_xlim(-0.03, 1.03)
            axes.set_ylim(len(names) - 0.5, -0.5)
    return figure


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def cross_site(table: pd.DataFrame, metric: Criterion, synthetic: bool) -> Chart:
    models, sites = table["model"].unique(), table["site"].unique()
    values = table.pivot(index="model", columns="site", values=metric.key).reindex(
        models, columns=sites
    )
    size = (COLUMN if len(sites) <= 5 else PAGE_WIDTH, 1.7 + 0.33 * len(models))
    with chart(
        f"{_capital(metric.title)} of each site's own model on each site", synthetic, *size
    ) as figure:
        axes = figure.subplots()
        ends = () if metric.by_chance is None else (metric.by_chance, 1)
        shades = Normalize(*ends)(np.ma.masked_invalid(metric.sign * values.to_numpy(float)))
        axes.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(values.to_numpy(float)):
            text = (
                "undef."
                if np.isnan(value)
                else f"{value:.2f}"
                if abs(value) < 10
                else f"{value:.3g}"
            )
            tone = "white" if shades.filled(0)[row, column] > 0.6 else INK
            weight = "bold" if models[row] == f"{sites[column]} alone" else "normal"
            axes.text(column, row, text, ha="center", va="center", color=tone, weight=weight)
        axes.set_xticks(range(len(sites)), [short(s, 20) for s in sites], rotation=30, ha="right")
        axes.set_yticks(range(len(models)), [*map(folded, models)])
        axes.set(xlabel="Scored on (bold: its own site)", ylabel="Model")
    return figure


def reliability_diagrams(stages: Mapping[str, pd.DataFrame], of: str, synthetic: bool) -> Chart:
    """Draw a reliability diagram for each stage.

    `stages` has each one's bins, under its title. `of` says what the probability is of.
    """
    with chart("Reliability", synthetic, COLUMN, 4.2 + 0.15 * len(stages)) as figure:
        curve, counts = figure.subplots(2, 1, sharex=True, height_ratios=(4, 1))
        curve.plot([0, 1], [0, 1], c="#999999", lw=0.6)
        entries, width = [], 0.09 / len(stages)
        for index, (title, bins) in enumerate(stages.items()):
            hits = (bins["true"] * bins["count"]).round()
            # Jeffreys' interval, which stays wide in a bin of one or two images.
            low, high = stats.beta.interval(0.95, hits + 0.5, bins["count"] - hits + 0.5)
            curve.vlines(bins["said"], low, high, color=colour(index), alpha=0.45)
            (drawn,) = curve.plot(bins["said"], bins["true"], marker=marker(index), **line(index))
            entries.append((drawn, title))
            places = bins.index / 10 + (index + 0.5) * width
            counts.bar(places, bins["count"], width, **bar(index))
        curve.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), ylabel="Share that came true")
        counts.set(xlabel=f"Probability of {short(of, 22)}", ylabel="Images")
        legend(figure, entries)
    return figure


def decision_curve(benefit: pd.DataFrame, synthetic: bool) -> Chart:
    ways = {"Follow the model": benefit["model"], "Act on everyone": benefit["everyone"]}
    with chart("Decision curve", synthetic, COLUMN, 3.1) as figure:
        axes, entries = figure.subplots(), []
        for index, (name, curve) in enumerate(
            (ways | {"Act on nobody": 0 * benefit["model"]}).items()
        ):
            entries.append((axes.plot(curve, marker="" if index else "o", **line(index))[0], name))
        top = max(benefit.to_numpy().max(), 0.02)
        axes.set(xlabel="Threshold of probability", xlim=(0, 1), ylim=(-0.3 * top, 1.15 * top))
        axes.set_ylabel("Net benefit (cases found per image)")
        legend(figure, entries)
    return figure


def gain_forest(table: pd.DataFrame, metric: Criterion, synthetic: bool) -> Chart:
    table = table.head(_MOST_ROWS)
    title = "Each site's gain from joining, with 95% intervals"
    with chart(title, synthetic, COLUMN, 1.2 + 0.32 * len(table)) as figure:
        axes, places = figure.subplots(), np.arange(len(table))
        axes.hlines(places, table["gain_low"], table["gain_high"], color=colour(0))
        axes.plot(table["gain"], places, "s", c=colour(0))
        axes.axvline(0, c=INK, lw=0.8)
        axes.set_yticks(places, [*map(folded, table["site"])])
        axes.set(xlabel=_capital(metric.gain_in_words), ylim=(len(table) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=4)
    return figure


def learning_by_size(curve: pd.DataFrame, metric: Criterion, synthetic: bool) -> Chart:
    sites, entries = curve.groupby("site"), {}
    title = f"Test {metric.title} by a site's own training patients, with 95% intervals"
    with chart(title, synthetic, COLUMN, 0.8 + 1.8 * len(sites)) as figure:
        panels = figure.subplots(len(sites), 1, squeeze=False)[:, 0]
        for axes, (site, points) in zip(panels, sites, strict=True):
            for index, (model, rows) in enumerate(points.groupby("model")):
                sizes, style = rows["patients"], {"marker": marker(index), **line(index)}
                (entries[model],) = axes.plot(sizes, rows[metric.key], **style)
                band = (sizes, rows[f"{metric.key}_low"], rows[f"{metric.key}_high"])
                axes.fill_between(*band, color=colour(index), alpha=0.15, lw=0)
            axes.set(title=short(str(site), 40), xscale="log", ylabel=_capital(metric.title))
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.minorticks_off()
        panels[-1].set_xlabel("Its own training patients")
        legend(figure, [(drawn, model) for model, drawn in entries.items()])
    return figure


def site_comparison(
    table: pd.DataFrame, roles: Sequence[str], metric: Criterion, synthetic: bool
) -> Chart:
    title = f"Test {metric.title} with 95% intervals"
    if len(table) > _MOST_SITES:
        title += f", first {_MOST_SITES - 1} sites"
        table = pd.concat([table.head(_MOST_SITES - 1), table.tail(1)])
    table = table.reset_index(drop=True)
    models = [(role, table[_with_ends(role)]) for role in roles if role in table]
    with chart(title, synthetic, COLUMN, 1.3 + 0.5 * len(table)) as figure:
        chance = metric.by_chance
        label = _capital(metric.title) + ("" if chance is None else f" ({chance:g} is chance)")
        label += "" if metric.higher_is_better else " (lower is better)"
        _draw(figure, table["site"].tolist(), models, label, chance)
    return figure


def cells_at_sites(name: str, rows: pd.DataFrame, key: str, metric: str, synthetic: bool) -> Chart:
    sites = rows["site"].unique().tolist()
    cells = rows.set_axis(rows["site"].map(sites.index)).groupby("cell", sort=False)
    models = [(short(str(cell), 40), own[_with_ends(key)]) for cell, own in cells]
    height = 1.3 + len(sites) * (0.25 + 0.14 * len(models))
    with chart(
        f"{short(name, 40)}: at each site", synthetic, COLUMN, height + 0.15 * len(models)
    ) as figure:
        _draw(figure, sites, models, f"Test {metric}", Criterion.built_in(key).by_chance)
    return figure


def _with_ends(column: str) -> list[str]:
    return [column, f"{column}_low", f"{column}_high"]


def _draw(
    figure: Chart,
    sites: Sequence[str],
    models: Sequence[tuple[str, pd.DataFrame]],
    label: str,
    chance: float | None,
) -> None:
    """Draw each model's estimates by site.

    Each model's table has a value and its interval's ends, by the site's place in `sites`.
    """
    axes, entries = figure.subplots(), []
    for index, (name, rows) in enumerate(models):
        value, low, high = rows.to_numpy(float).T
        places = rows.index + 0.7 * ((index + 0.5) / len(models) - 0.5)
        axes.hlines(places, low, high, color=colour(index))
        (points,) = axes.plot(value, places, marker(index), c=colour(index))
        entries.append((points, name))
    if chance is not None:
        axes.axvline(chance, c="#BBBBBB", ls=":")
    axes.set_yticks(range(len(sites)), [*map(folded, sites)])
    axes.set(xlabel=label, ylim=(len(sites) - 0.5, -0.5))
    if entries:
        legend(figure, entries)
    else:
        say_empty(axes, "There are no test images")
