"""Figures about privacy. They hold aggregates only."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.ticker import FuncFormatter, NullFormatter

from fedlens.display.plots.style import (
    COLUMN,
    INK,
    PAGE_WIDTH,
    Chart,
    chart,
    colour,
    legend,
    line,
    marker,
    short,
)
from fedlens.metrics.results import roc_points

_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:g}")


def privacy_utility(
    name: str, cells: pd.DataFrame, metrics: Mapping[str, str], unit: str, synthetic: bool
) -> Chart:
    """Cells of one `series` are joined, and those with no `epsilon` are drawn as levels."""
    entries = {}
    with chart(
        f"{short(name, 50)}: what privacy costs", synthetic, COLUMN, 1 + 2 * len(metrics)
    ) as figure:
        for axes, (key, title) in zip(
            figure.subplots(len(metrics), 1), metrics.items(), strict=True
        ):
            axes.set(title=f"Test {title}", xscale="log")
            axes.set_xlabel(f"Epsilon per {unit} (less is more private)")
            for index, (series, points) in enumerate(cells.groupby("series", sort=False)):
                private, tone = (
                    points.dropna(subset="epsilon").sort_values("epsilon"),
                    colour(index),
                )
                low, high = f"{key}_low", f"{key}_high"
                axes.vlines(private["epsilon"], private[low], private[high], color=tone)
                (drawn,) = axes.plot(private["epsilon"], private[key], marker(index) + "-", c=tone)
                entries[short(f"{series or 'with DP'}", 40)] = drawn
                for _, plain in points[points["epsilon"].isna()].iterrows():
                    level = tone if series else INK
                    entries["without DP"] = axes.axhline(plain[key], c=level, ls="--", lw=1)
                    axes.axhspan(plain[low], plain[high], color=level, alpha=0.08, lw=0)
            ticks = sorted({float(f"{epsilon:.2g}") for epsilon in cells["epsilon"].dropna()})
            if len(ticks) <= 8:
                axes.set_xticks(ticks)
            axes.xaxis.set(major_formatter=_PLAIN_NUMBERS, minor_formatter=NullFormatter())
        legend(figure, [(drawn, label) for label, drawn in entries.items()])
    return figure


def attack_curves(scores: Mapping[str, pd.DataFrame], synthetic: bool) -> Chart:
    """Draw each attack's ROC curve.

    On logarithmic axes too: an attack that is sure of a few patients shows only there.
    """
    least = 1 / max((~rows["member"]).sum() for rows in scores.values()) / 2
    with chart("Membership inference", synthetic, PAGE_WIDTH, 4.4) as figure:
        entries = {}
        for axes, scale in zip(figure.subplots(1, 2), ("linear", "log"), strict=True):
            start = least if scale == "log" else 0
            axes.set(xscale=scale, yscale=scale, xlim=(start, 1), ylim=(start, 1), box_aspect=1)
            axes.set(xlabel="Held-out images accused", ylabel="Training images found")
            axes.set_title("All rates" if scale == "linear" else "Low rates, enlarged")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set(major_formatter=_PLAIN_NUMBERS, minor_formatter=NullFormatter())
            (entries["chance"],) = axes.plot([start, 1], [start, 1], c="#999999", ls=":")
            for index, (name, rows) in enumerate(scores.items()):
                points = roc_points(rows["member"].to_numpy(), rows["score"].to_numpy())
                assert points
                (entries[short(name, 40)],) = axes.plot(*np.maximum(points, start), **line(index))
        legend(figure, [(drawn, label) for label, drawn in entries.items()])
    return figure
