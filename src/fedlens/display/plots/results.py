"""Figures of a run. They hold aggregates only."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedlens.display.plots.style import (
    COLOURS,
    COLUMN,
    INK,
    Chart,
    chart,
    colour,
    legend,
    line,
    say_empty,
    short,
)
from fedlens.display.table import EstimateCell
from fedlens.metrics.results import Results
from fedlens.targets.metric import Criterion

if TYPE_CHECKING:
    from fedlens.models.bundle import Bundle

_CURVES = {
    "train/loss": "Training loss",
    "val/loss": "Validation loss",
}
_MOST_SITES_DRAWN, _MOST_INSIDE = 30, 3
_SETS = {"test": "Test set of all sites", "external": "External test set", "val": "Validation set"}


def curves_of(metric: Criterion) -> dict[str, str]:
    return _CURVES | {f"val/{metric.key}": f"Validation {metric.title}"}


def learning_curves(
    history: pd.DataFrame,
    metrics: Mapping[str, float],
    synthetic: bool,
    curves: Mapping[str, str],
) -> Chart:
    sites = sorted({key[5:].rsplit("/", 2)[0] for key in history if key.startswith("site/")})
    marker = "o" if len(history) < 6 else None
    entries: dict[str, Any] = {}
    curves = dict(curves)
    if (
        "privacy/epsilon" in history and "train/loss" in curves
    ):  # The training loss stays at the sites.
        del curves["train/loss"]
        curves["train/epsilon"] = "Epsilon spent, at most"
        history = history.rename(columns={"privacy/epsilon": "train/epsilon"})
    # A closed-form head has no training loss, and too few validation images give no AUC.
    drawn = {key: t for key, t in curves.items() if key in history and history[key].notna().any()}
    with chart("Learning by round", synthetic, COLUMN, 1.2 + 1.6 * len(drawn)) as figure:
        panels = figure.subplots(max(len(drawn), 1), 1, squeeze=False)[:, 0]
        if not drawn:
            say_empty(panels[0], "None: no training steps and no validation images")
        for axes, (key, title) in zip(panels, drawn.items(), strict=False):
            axes.set(ylabel=title, xlabel="Round")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            named = len(sites) <= len(COLOURS)
            for index, site in enumerate(sites[:_MOST_SITES_DRAWN]):
                if (column := f"site/{site}/{key}") in history:
                    style = line(index) if named else {"color": "#BBBBBB"}
                    rounds = history.dropna(subset=column)  # A site may sit out a round.
                    dot = marker or ("." if len(rounds) < len(history) else None)
                    (one,) = axes.plot(rounds["round"], rounds[column], marker=dot, **style)
                    entries[short(site) if named else "single sites"] = one
            (entries["all sites"],) = axes.plot(
                history["round"], history[key], c=INK, lw=2.2, marker=marker
            )
            if "kept_round" in metrics:
                entries["kept round"] = axes.axvline(metrics["kept_round"], c=INK, ls=":", lw=1)
        if entries:
            legend(figure, [(one, label) for label, one in entries.items()])
    return figure


def held_out_charts(
    results: Mapping[str, Results], bundle: "Bundle", unit: str
) -> dict[str, Chart]:
    """Draw the results of the test set and of any external one, by split."""
    held_out = (split for split in results if split != "val")
    return {split: held_out_results(split, results[split], bundle, unit) for split in held_out}


def held_out_results(split: str, results: Results, bundle: "Bundle", unit: str) -> Chart:
    classes, positive, counts = bundle.classes, bundle.positive, np.array(results.confusion)
    title = f"{_SETS[split]}, {int(counts.sum()) or results.cases:,} {unit}s"
    if bundle.outcome.kind == "number":
        return _agreement(title, results, bundle.synthetic)
    if bundle.outcome.kind == "mask":
        return _dice_histogram(title, results.dice_counts, unit, bundle.synthetic)
    drawn = [positive] if len(classes) == 2 and positive else classes
    curves = [(name, name, results) for name in drawn]
    below = 0.17 * len(curves) * (len(curves) > _MOST_INSIDE)
    if not counts.size:
        with chart(title, bundle.synthetic, COLUMN, 3.6 + below) as figure:
            _draw_roc(figure.subplots(), curves)
        return figure
    with chart(title, bundle.synthetic, COLUMN, 5.4 + 0.2 * len(classes) + below) as figure:
        roc, confusion = figure.subplots(2, 1, height_ratios=(3, 0.8 + 0.3 * len(classes)))
        _draw_roc(roc, curves)
        _draw_confusion(confusion, counts, classes)
    return figure


def _dice_histogram(title: str, counts: Sequence[int], unit: str, synthetic: bool) -> Chart:
    with chart(title, synthetic, COLUMN, 2.8) as figure:
        axes = figure.subplots()
        axes.set(xlabel="Dice", ylabel=f"{unit.capitalize()}s", xlim=(0, 1))
        if not counts:
            say_empty(axes, "Not drawn: each case's Dice stays at its site")
            return figure
        axes.stairs(counts, np.linspace(0, 1, len(counts) + 1), fill=True, color=colour(0))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _agreement(title: str, results: Results, synthetic: bool) -> Chart:
    with chart(title, synthetic, COLUMN, 3.9) as figure:
        axes = figure.subplots()
        axes.set(xlabel="Predicted", ylabel="True")
        if not results.agreement:
            say_empty(axes, "Not drawn: the values are too few, or stay at the sites")
            return figure
        said, true, spread = np.array(results.agreement).T
        points = axes.errorbar(said, true, spread, fmt="o", c=colour(0))
        same = axes.axline((said[0], said[0]), slope=1, c="#999999", lw=0.8)
        legend(figure, [(points, "like predictions: mean and deviation"), (same, "no error")])
    return figure


def roc_by_model(sites: Mapping[str, Mapping[str, Results]], of: str, synthetic: bool) -> Chart:
    """Draw, for each site, the curve of the class `of` under each model."""
    title = f"ROC curves for {short(of)} at each site, with 95% bands"
    with chart(title, synthetic, COLUMN, 0.4 + 3.2 * len(sites)) as figure:
        panels = figure.subplots(len(sites), 1, squeeze=False)[:, 0]
        for axes, (site, models) in zip(panels, sites.items(), strict=True):
            _draw_roc(axes, [(model, of, results) for model, results in models.items()])
            axes.set_title(short(site, 40))
    return figure


def _draw_roc(axes: Axes, curves: Sequence[tuple[str, str, Results]]) -> None:
    """Draw ROC curves, each from its label, its class and its results."""
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    axes.plot([0, 1], [0, 1], c="#BBBBBB", lw=0.6)
    entries = []
    for index, (label, name, results) in enumerate(curves):
        if name not in results.curves:
            continue
        (drawn,) = axes.plot(*results.curves[name], lw=1.5, **line(index))
        label = short(label, 12)
        if name in results.aucs:  # Runs that the first release deployed have none.
            label += f": {EstimateCell(*results.aucs[name])}"
            if len(curves) <= _MOST_INSIDE:
                axes.fill_between(*results.band(name), color=colour(index), alpha=0.13, lw=0)
        entries.append((drawn, label))
    if not entries:
        say_empty(axes, "Undefined: one class only")
    elif len(entries) > _MOST_INSIDE:  # Inside, it would cover the curves.
        legend(cast(Figure, axes.figure), entries)
    else:
        corner: dict[str, Any] = {"loc": "lower right", "handlelength": 1.6, "borderaxespad": 0.1}
        axes.legend(*zip(*entries, strict=True), title="AUC", alignment="right", **corner)


def _draw_confusion(axes: Axes, counts: np.ndarray, classes: Sequence[str]) -> None:
    axes.imshow(counts, cmap="Blues", vmin=0, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        tone = "white" if count > counts.max() / 2 else INK
        axes.text(column, row, str(count), ha="center", va="center", color=tone)
    names = [short(name, 16) for name in classes]
    slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if len(classes) > 2 else {}
    axes.set_xticks(range(len(classes)), names, **slant)
    axes.set_yticks(range(len(classes)), names)
    axes.set(xlabel="Predicted", ylabel="True")
