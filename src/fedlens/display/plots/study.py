"""Figures of an ablation or a search. They hold aggregates only."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedlens.display.plots.style import (
    COLUMN,
    INK,
    PAGE_WIDTH,
    Chart,
    chart,
    colour,
    folded,
    legend,
    line,
    marker,
    say_empty,
    short,
)
from fedlens.metrics.results import comparable_scores, roc_points
from fedlens.targets.classification import ranked_classes
from fedlens.targets.questions import YES_OR_NO
from fedlens.targets.target import Target

_MOST_CELLS = 60
_VERDICT_COLOURS = {"better": colour(2), "worse": colour(5), "non-inferior": colour(0)}
_FALSE_ALARMS = np.linspace(0, 1, 201)


class Curves(NamedTuple):
    histories: Sequence[pd.DataFrame]
    scored: Sequence[pd.DataFrame]
    target: Target


def cell_comparison(
    name: str, summary: pd.DataFrame, key: str, metric: str, margin: float, synthetic: bool
) -> Chart:
    """Draw the cells' comparison. `summary` is indexed by their names."""
    title = short(name, 50) + (f", first {_MOST_CELLS} cells" if len(summary) > _MOST_CELLS else "")
    cells = summary.head(_MOST_CELLS)
    places = np.arange(len(cells))
    with chart(title, synthetic, COLUMN, 2 + 0.8 * len(cells)) as figure:
        level, difference = figure.subplots(2, 1)
        level.hlines(places, cells[f"{key}_low"], cells[f"{key}_high"], color=INK)
        (test,) = level.plot(cells[key], places, "o", c=INK)
        (validation,) = level.plot(cells["validation"], places, "|", c=colour(1), ms=10, mew=2)
        names = [folded(cell, 48) for cell in cells.index]
        level.set_yticks(places, names)
        level.set(xlabel=metric, ylim=(len(cells) - 0.5, -0.5))

        tones = [_VERDICT_COLOURS.get(verdict, colour(7)) for verdict in cells["verdict"]]
        difference.hlines(places, cells["difference_low"], cells["difference_high"], color=tones)
        difference.scatter(cells["difference"], places, c=tones, zorder=3)
        difference.axvline(0, c=INK, lw=0.8)
        edge = difference.axvline(-margin, c=INK, ls=":", lw=1)
        within = ", within sites" if cells.filter(["within_sites"]).notna().any(axis=None) else ""
        difference.set(xlabel=f"Difference from the reference{within}", ylim=level.get_ylim())
        difference.set_yticks(places, names)
        difference.locator_params(axis="x", nbins=4)
        for place, verdict in zip(places, cells["verdict"], strict=True):
            where = difference.get_yaxis_transform()
            difference.text(1, place - 0.12, verdict, ha="right", va="bottom", transform=where)
        legend(
            figure,
            [(test, "test, with 95% interval"), (validation, "validation"), (edge, "margin")],
        )
    return figure


def cell_curves(
    name: str, cells: Mapping[str, Curves], key: str, metric: str, synthetic: bool
) -> Chart:
    has_roc = all(curves.target.kind != "number" for curves in cells.values())
    height = (5.8 if has_roc else 2.8) + 0.17 * len(cells)
    with chart(f"{short(name, 50)}: means over runs", synthetic, COLUMN, height) as figure:
        ratios = (2, 3)[: 1 + has_roc]
        learning, *rocs = figure.subplots(len(ratios), squeeze=False, height_ratios=ratios)[:, 0]
        learning.set(title=f"Validation {metric}", xlabel="Round")
        learning.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        several = any(len(curves.target.classes) > 2 for curves in cells.values())
        for roc in rocs:
            roc.set(title="Test ROC" + (", mean over classes" if several else ""), aspect="equal")
            roc.set(xlabel="1 - specificity", ylabel="Sensitivity")
            roc.plot([0, 1], [0, 1], c="#BBBBBB", ls=":")
        entries = []
        for index, (cell, curves) in enumerate(cells.items()):
            rounds = pd.concat(curves.histories).reindex(columns=["round", f"val/{key}"])
            mean = rounds.groupby("round")[f"val/{key}"].mean()
            dot = marker(index) if len(mean) < 6 else None
            entries.append((learning.plot(mean, marker=dot, **line(index))[0], short(cell, 40)))
            for roc in rocs:
                _draw_mean_roc(roc, curves, index)
        if all(np.isnan(drawn.get_ydata()).all() for drawn, _ in entries):
            say_empty(learning, "Undefined: too few validation images")
        legend(figure, entries)
    return figure


def _draw_mean_roc(axes: Axes, curves: Curves, index: int) -> None:
    heights, target, scored = [], curves.target, curves.scored
    if not target.is_exclusive:
        scored = [target.yes_or_no(rows, name) for rows in scored for name in target.questions]
        target = YES_OR_NO
    for rows in scored:
        for column in ranked_classes(len(target.classes)):
            scores = comparable_scores(rows, target.classes, column)
            if points := roc_points(target.encode(rows) == column, scores):
                heights.append(np.interp(_FALSE_ALARMS, points[0], points[1]))
    if heights:
        axes.plot([0, *_FALSE_ALARMS], [0, *np.mean(heights, axis=0)], **line(index))


def search_chart(
    name: str,
    trials: pd.DataFrame,
    importance: Mapping[str, float],
    metric: str,
    minimises: bool,
    synthetic: bool,
) -> Chart:
    with chart(short(name, 60), synthetic, PAGE_WIDTH, 3.2) as figure:
        history, shares = figure.subplots(1, 2, width_ratios=(3, 2))
        complete, pruned = (trials[trials["state"] == state] for state in ("complete", "pruned"))
        values = complete["value"].reindex(trials.index)
        best = (values.cummin() if minimises else values.cummax()).ffill()
        entries = [
            (history.plot(complete["trial"], complete["value"], "o", c=colour(0))[0], "finished"),
            (history.step(trials["trial"], best, where="post", c=INK)[0], "best so far"),
        ]
        if len(pruned):
            (points,) = history.plot(pruned["trial"], pruned["value"], "x", c=colour(1))
            entries.append((points, "pruned, at its last round"))
        history.set(title="History", xlabel="Trial", ylabel=f"Validation {metric}")
        history.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        legend(figure, entries)

        shares.barh(range(len(importance)), list(importance.values()), color=colour(0))
        shares.set_yticks(range(len(importance)), [short(key, 30) for key in importance])
        shares.set(title="Importance", xlabel="Share of the variance (fANOVA)", xlim=(0, 1))
        shares.invert_yaxis()
        if not importance:
            say_empty(shares, "Undefined: no two trials differ")
    return figure
