"""Figures of a run. They hold aggregates only."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedlens.display.plots.style import COLOURS, INK, Chart, chart, colour, legend, say_empty, short
from fedlens.metrics.results import Results

if TYPE_CHECKING:
    from fedlens.models.bundle import Bundle

_CURVES = {
    "train/loss": "Training loss",
    "val/loss": "Validation loss",
    "val/auc": "Validation AUC",
}
MORE_CURVES = {
    "val/accuracy": "Validation accuracy",
    "val/f1_macro": "Validation macro F1",
    "val/f1_weighted": "Validation weighted F1",
}
_MOST_SITES_DRAWN = 30
_SETS = {"test": "Test set of all sites", "external": "External test set", "val": "Validation set"}


def learning_curves(
    history: pd.DataFrame,
    metrics: Mapping[str, float],
    synthetic: bool,
    curves: Mapping[str, str] = _CURVES,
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
    with chart("Learning by round", synthetic, 1 + 3 * max(len(drawn), 1.5), 3.4) as figure:
        panels = figure.subplots(1, max(len(drawn), 1), squeeze=False)[0]
        if not drawn:
            say_empty(panels[0], "None: no training steps and no validation images")
        for axes, (key, title) in zip(panels, drawn.items(), strict=False):
            axes.set(title=title, xlabel="Round")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            named = len(sites) <= len(COLOURS)
            for index, site in enumerate(sites[:_MOST_SITES_DRAWN]):
                if (column := f"site/{site}/{key}") in history:
                    tone = colour(index) if named else "#BBBBBB"
                    own = history.dropna(subset=column)  # A site may sit out a round.
                    dot = marker or ("." if len(own) < len(history) else None)
                    (line,) = axes.plot(own["round"], own[column], c=tone, marker=dot)
                    entries[short(site) if named else "single sites"] = line
            (entries["all sites"],) = axes.plot(
                history["round"], history[key], c=INK, lw=2.2, marker=marker
            )
            if "kept_round" in metrics:
                entries["kept round"] = axes.axvline(metrics["kept_round"], c=INK, ls=":", lw=1)
        if entries:
            legend(figure, [(line, label) for label, line in entries.items()])
    return figure


def held_out_charts(
    results: Mapping[str, Results], bundle: "Bundle", unit: str
) -> dict[str, Chart]:
    """By split: the test set and any external one."""
    held_out = (split for split in results if split != "val")
    return {split: held_out_results(split, results[split], bundle, unit) for split in held_out}


def held_out_results(split: str, results: Results, bundle: "Bundle", unit: str) -> Chart:
    classes, positive, counts = bundle.classes, bundle.positive, np.array(results.confusion)
    title = f"{_SETS[split]}, {counts.sum():,} {unit}s"
    with chart(title, bundle.synthetic, 8.5, 3.8 + 0.15 * len(classes)) as figure:
        roc, confusion = figure.subplots(1, 2)
        drawn = [positive] if len(classes) == 2 and positive else classes
        _draw_roc(roc, {name: rates for name, rates in results.curves.items() if name in drawn})
        _draw_confusion(confusion, counts, classes)
    return figure


def _draw_roc(axes: Axes, curves: Mapping[str, list[list[float]]]) -> None:
    axes.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    axes.plot([0, 1], [0, 1], c="#BBBBBB", ls=":")
    lines: dict[str, Any] = {}
    for name, rates in curves.items():
        (lines[name],) = axes.plot(*rates, c=colour(len(lines)), lw=1.8)
    if lines:
        entries = [(line, short(name)) for name, line in lines.items()]
        if len(entries) > 3:  # Inside, it would cover the curves.
            legend(cast(Figure, axes.figure), entries, columns=4)
        else:
            axes.legend(*zip(*entries, strict=True), loc="lower right")
    else:
        say_empty(axes, "Undefined: one class only")


def _draw_confusion(axes: Axes, counts: np.ndarray, classes: Sequence[str]) -> None:
    axes.imshow(counts, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(counts):
        tone = "white" if count > counts.max() / 2 else INK
        axes.text(column, row, str(count), ha="center", va="center", color=tone)
    names = [short(name, 16) for name in classes]
    slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if len(classes) > 3 else {}
    axes.set_xticks(range(len(classes)), names, **slant)
    axes.set_yticks(range(len(classes)), names)
    axes.set(title="Confusion", xlabel="Predicted", ylabel="True")
