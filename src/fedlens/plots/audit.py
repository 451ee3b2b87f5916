"""The audit's pictures."""

from pathlib import Path

import pandas as pd
from PIL import Image, ImageOps

from fedlens.data.cohort import Cohort
from fedlens.data.images import load_image
from fedlens.plots.style import COLOURS, INK, Chart, chart, colour, short

_PAIRS_ACROSS, _MOST_PAIRS = 3, 9
_ALARM = COLOURS[5]
_MARKERS = "o^sDv"


def duplicate_gallery(cohort: Cohort, frame: int | str | None) -> Chart:
    """Two images from each of the most troubling sets. This figure shows patients."""
    sets = cohort.audit.duplicate_rows[:_MOST_PAIRS]
    lines = -(-len(sets) // _PAIRS_ACROSS)
    title = (
        f"Duplicates: {len(sets)} of {len(cohort.audit.duplicates):,} sets, label conflicts first"
    )
    with chart(title, cohort.synthetic, 11, 0.4 + 2.15 * lines) as figure:
        cells = figure.subfigures(lines, _PAIRS_ACROSS, squeeze=False, wspace=0.06).ravel()
        for cell, rows in zip(cells, sets, strict=False):
            conflict = rows["label"].nunique() > 1
            differing = rows.drop_duplicates("label" if conflict else "site")
            pair = (differing if len(differing) > 1 else rows).head(2)
            for axes, row in zip(cell.subplots(1, 2), pair.itertuples(), strict=True):
                axes.imshow(ImageOps.pad(Image.fromarray(load_image(row.path, frame)), (200, 200)))
                axes.set_axis_off()
                caption = (
                    f"{short(row.site, 11)}: {short(row.label, 12)}\n{short(Path(row.path).name)}"
                )
                axes.set_title(caption, fontsize=8, color=_ALARM if conflict else INK)
    return figure


def shortcuts(cohort: Cohort) -> Chart:
    table = cohort.audit.shortcuts
    title = "Predicting the label without the image"
    with chart(title, cohort.synthetic, 7, 1.2 + 0.35 * len(table)) as figure:
        axes = figure.subplots()
        tones = [_ALARM if alarming else colour(0) for alarming in table["alarming"]]
        bars = axes.barh(table["property"], table["auc"] - 0.5, left=0.5, height=0.6, color=tones)
        axes.bar_label(bars, [f"{auc:.2f}" for auc in table["auc"]], padding=3)
        axes.axvline(0.5, c=INK, lw=1)
        axes.set(xlim=(min(0.4, table["auc"].min() - 0.07), 1.05), ylim=(len(table) - 0.5, -0.5))
        axes.set_xlabel("Cross-validated AUC (0.5 is chance)")
    return figure


def feature_map(points: pd.DataFrame, title: str, holder: str, synthetic: bool) -> Chart:
    with chart(title, synthetic, 11, 4.4) as figure:
        for axes, (column, name) in zip(
            figure.subplots(1, 2), ((holder, holder), ("label", "class")), strict=True
        ):
            handles = {}
            for index, (value, own) in enumerate(points.groupby(column)):
                marker = _MARKERS[index % len(_MARKERS)]
                handles[value] = axes.scatter(
                    own["x"], own["y"], 12, colour(index), marker=marker, lw=0
                )
            axes.set(title=f"By {name}", xticks=[], yticks=[])
            if len(handles) <= 15:
                labels = [short(value, 16) for value in handles]
                axes.legend(handles.values(), labels, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
