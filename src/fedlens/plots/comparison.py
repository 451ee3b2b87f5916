"""Each site's test AUC alone, federated and pooled."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedlens.plots.style import Chart, chart, colour, legend, say_empty, short

_MOST_ROWS = 21


def site_comparison(table: pd.DataFrame, roles: Sequence[str], synthetic: bool) -> Chart:
    title = "Test AUC with 95% intervals"
    if len(table) > _MOST_ROWS:
        title += f", first {_MOST_ROWS - 1} sites"
        table = pd.concat([table.head(_MOST_ROWS - 1), table.tail(1)])
    with chart(title, synthetic, 7, 1.5 + 0.55 * len(table)) as figure:
        axes = figure.subplots()
        entries = []
        for index, role in enumerate(role for role in roles if role in table):
            height = np.arange(len(table)) + 0.22 * (index - (len(roles) - 1) / 2)
            axes.hlines(height, table[f"{role}_low"], table[f"{role}_high"], color=colour(index))
            (points,) = axes.plot(table[role], height, "osD"[index], c=colour(index))
            entries.append((points, role))
        axes.axvline(0.5, c="#BBBBBB", ls=":")
        axes.set_yticks(range(len(table)), [short(site) for site in table["site"]])
        axes.set(xlabel="AUC (0.5 is chance)", ylim=(len(table) - 0.5, -0.5))
        if entries:
            legend(figure, entries)
        else:
            say_empty(axes, "There are no test images")
    return figure
