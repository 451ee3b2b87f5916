"""Figures about the data and its audit."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from fedlens.data.cohort import Cohort
from fedlens.data.groups import STRATUM, strata
from fedlens.data.images.decode import load_image
from fedlens.data.images.store import ImageStore, image_refs
from fedlens.display.plots.style import (
    COLOURS,
    COLUMN,
    INK,
    Chart,
    bar,
    chart,
    colour,
    folded,
    legend,
    marker,
    short,
)
from fedlens.storage.columns import MASK_LABELS

_MOST_CLIENTS, _MOST_SITES, _COLUMNS = 30, 8, 8

_PAIRS_ACROSS, _MOST_PAIRS = 3, 9
_ALARM = COLOURS[5]
_REVIEWED_ACROSS = 2


def class_balance(cohort: Cohort) -> Chart:
    clients = list(cohort.clients[:_MOST_CLIENTS])
    counts = cohort.counts("client").reindex(clients, fill_value=0)
    title = f"{cohort.unit.capitalize()}s by site" + f" and {cohort.target.noun}" * (
        counts.shape[1] > 1
    )
    title += f", first {len(clients)} clients" if len(clients) < len(cohort.clients) else ""
    with chart(title, cohort.synthetic, COLUMN, 1.4 + 0.3 * len(clients)) as figure:
        axes = figure.subplots()
        left, entries = np.zeros(len(clients)), []
        for index, name in enumerate(counts):
            bars = axes.barh(range(len(clients)), counts[name], left=left, **bar(index))
            left = left + counts[name].to_numpy()
            entries.append((bars, short(name)))
        axes.set_yticks(range(len(clients)), [*map(folded, clients)])
        axes.set(xlabel=f"{cohort.unit.capitalize()}s", ylim=(len(clients) - 0.4, -0.6))
        legend(figure, entries)
    return figure


def _shown(frame: int | str | None) -> int | str:
    return "middle" if frame is None else frame


def model_inputs(cohort: Cohort, store: ImageStore) -> Chart:
    """Training images exactly as the model gets them. This figure shows patients."""
    import torch  # Slow to import, and the other figures do without.

    from fedlens.data.images.augment import to_input

    train = cohort.manifest.query("split == 'train'").sort_values("digest")
    sites = [site for site in cohort.layouts if site in set(train["site"])][:_MOST_SITES]
    size = store.settings.size
    title = f"What the model sees, {size} by {size} px"
    with chart(title, cohort.synthetic, 10.5, 0.4 + 1.5 * len(sites)) as figure:
        for site, row in zip(
            sites, figure.subplots(len(sites), _COLUMNS, squeeze=False), strict=True
        ):
            site_rows = train[train["site"] == site]
            in_turn = (
                site_rows.groupby(strata(site_rows)).cumcount().sort_values(kind="stable").index
            )
            chosen = site_rows.loc[in_turn[:_COLUMNS]].sort_values("label")
            for axes in row:
                axes.set(xticks=[], yticks=[], frame_on=False)
            for axes, image, label in zip(row, image_refs(chosen), chosen["label"], strict=False):
                (seen,) = to_input([store.get(image)], store.settings, torch.device("cpu"))
                axes.imshow(seen.permute(1, 2, 0).numpy())
                axes.set_title(short(str(label), 16), fontsize=8)
            row[0].set_ylabel(short(site, 16))
    return figure


def duplicate_gallery(cohort: Cohort, frame: int | str | None) -> Chart:
    """Draw two images from each of the most troubling sets. This figure shows patients."""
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
                axes.imshow(
                    ImageOps.pad(Image.fromarray(load_image(row.path, _shown(frame))), (200, 200))
                )
                axes.set_axis_off()
                about = f"{short(row.site, 11)}: {short(str(row.label), 12)}"
                caption = f"{about}\n{short(Path(row.path).name)}"
                axes.set_title(caption, fontsize=8, color=_ALARM if conflict else INK)
    return figure


def review_gallery(rows: pd.DataFrame, frame: int | str | None, synthetic: bool) -> Chart:
    """Draw the images to review. This figure shows patients."""
    lines, title = -(-len(rows) // _REVIEWED_ACROSS), f"Ranks {rows['rank'].min()} and on"
    with chart(title, synthetic, COLUMN, 0.3 + 2.25 * lines) as figure:
        cells = figure.subplots(lines, _REVIEWED_ACROSS, squeeze=False).ravel()
        for axes in cells:
            axes.set_axis_off()
        for axes, row in zip(cells, rows.itertuples(), strict=False):
            axes.imshow(
                ImageOps.pad(Image.fromarray(load_image(row.path, _shown(frame))), (400, 400))
            )
            said = f"label: {short(row.label, 18)}\nmodel: {short(row.prediction, 18)}"
            axes.set_title(f"{row.rank}. {short(Path(row.path).name, 22)}\n{said}", fontsize=8)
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
    if points["label"].dtype.kind == "f":
        quarters = pd.qcut(points["label"], 4, duplicates="drop")
        points = points.assign(label=quarters.map(lambda part: f"up to {part.right:.3g}"))
    elif STRATUM in points and MASK_LABELS not in points:  # Each case's rarest finding.
        points = points.assign(label=strata(points))
    with chart(title, synthetic, COLUMN, 6.6) as figure:
        for axes, (column, name) in zip(
            figure.subplots(2, 1),
            ((holder, holder), ("label", "label" if STRATUM in points else "class")),
            strict=True,
        ):
            handles = {}
            for index, (value, part) in enumerate(points.groupby(column)):
                handles[value] = axes.scatter(
                    part["x"], part["y"], 9, colour(index), marker=marker(index), lw=0
                )
            axes.set(title=f"By {name}", xticks=[], yticks=[])
            if len(handles) <= 15:
                labels = [short(value, 16) for value in handles]
                below = {"loc": "upper left", "bbox_to_anchor": (0, 0), "ncols": 2}
                axes.legend(handles.values(), labels, **below)
    return figure
