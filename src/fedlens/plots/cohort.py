"""Figures of the data."""

import numpy as np

from fedlens.data.cohort import Cohort
from fedlens.data.store import ImageStore, image_refs
from fedlens.plots.style import Chart, chart, colour, legend, short

_MOST_CLIENTS, _MOST_SITES, _COLUMNS = 30, 8, 8


def class_balance(cohort: Cohort) -> Chart:
    clients = list(cohort.clients[:_MOST_CLIENTS])
    counts = cohort.manifest.groupby(["client", "label"]).size().unstack(fill_value=0).loc[clients]
    title = "Images by client and class"
    title += f", first {len(clients)} clients" if len(clients) < len(cohort.clients) else ""
    with chart(title, cohort.synthetic, 7, 1.5 + 0.3 * len(clients)) as figure:
        axes = figure.subplots()
        left, entries = np.zeros(len(clients)), []
        for index, name in enumerate(cohort.classes):
            bars = axes.barh(range(len(clients)), counts[name], left=left, color=colour(index))
            left = left + counts[name].to_numpy()
            entries.append((bars, short(name)))
        axes.set_yticks(range(len(clients)), [short(client) for client in clients])
        axes.set(xlabel="Images", ylim=(len(clients) - 0.4, -0.6))
        legend(figure, entries)
    return figure


def model_inputs(cohort: Cohort, store: ImageStore) -> Chart:
    """Training images exactly as the model gets them. This figure shows patients."""
    import torch  # Slow to import, and the other figures do without.

    from fedlens.data.augment import to_input

    train = cohort.manifest.query("split == 'train'").sort_values("digest")
    sites = [site for site in cohort.layouts if site in set(train["site"])][:_MOST_SITES]
    size = store.settings.size
    title = f"What the model sees, {size} by {size} px"
    with chart(title, cohort.synthetic, 10.5, 0.4 + 1.5 * len(sites)) as figure:
        for site, row in zip(
            sites, figure.subplots(len(sites), _COLUMNS, squeeze=False), strict=True
        ):
            own = train[train["site"] == site]
            in_turn = own.groupby("label").cumcount().sort_values(kind="stable").index
            chosen = own.loc[in_turn[:_COLUMNS]].sort_values("label")
            for axes in row:
                axes.set(xticks=[], yticks=[], frame_on=False)
            for axes, image, label in zip(row, image_refs(chosen), chosen["label"], strict=False):
                (seen,) = to_input([store.get(image)], store.settings, torch.device("cpu"))
                axes.imshow(seen.permute(1, 2, 0).numpy())
                axes.set_title(short(label, 16), fontsize=8)
            row[0].set_ylabel(short(site, 16))
    return figure
