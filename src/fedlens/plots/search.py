"""A hyperparameter search: its history, and which settings mattered."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.ticker import MaxNLocator

from fedlens.plots.style import INK, Chart, chart, colour, legend, say_empty, short


def search_chart(
    name: str,
    trials: pd.DataFrame,
    importance: Mapping[str, float],
    metric: str,
    minimises: bool,
    synthetic: bool,
) -> Chart:
    with chart(short(name, 60), synthetic, 10, 3.6) as figure:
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
