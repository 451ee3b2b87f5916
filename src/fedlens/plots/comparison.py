"""Models side by side at each site: a run and its baselines, or a study's cells."""

from collections.abc import Sequence

import pandas as pd

from fedlens.plots.style import Chart, chart, colour, legend, say_empty, short

_MOST_ROWS = 21


def site_comparison(table: pd.DataFrame, roles: Sequence[str], synthetic: bool) -> Chart:
    title = "Test AUC with 95% intervals"
    if len(table) > _MOST_ROWS:
        title += f", first {_MOST_ROWS - 1} sites"
        table = pd.concat([table.head(_MOST_ROWS - 1), table.tail(1)])
    table = table.reset_index(drop=True)
    models = [(role, table[_with_ends(role)]) for role in roles if role in table]
    with chart(title, synthetic, 7, 1.5 + 0.55 * len(table)) as figure:
        _draw(figure, table["site"].tolist(), models, "AUC (0.5 is chance)", chance=True)
    return figure


def cells_at_sites(name: str, rows: pd.DataFrame, key: str, metric: str, synthetic: bool) -> Chart:
    sites = rows["site"].unique().tolist()
    cells = rows.set_axis(rows["site"].map(sites.index)).groupby("cell", sort=False)
    models = [(short(str(cell), 40), own[_with_ends(key)]) for cell, own in cells]
    height = 1.3 + len(sites) * (0.25 + 0.14 * len(models))
    with chart(f"{short(name, 40)}: at each site", synthetic, 7, height) as figure:
        _draw(figure, sites, models, f"Test {metric}, with 95% interval", chance=key == "auc")
    return figure


def _with_ends(column: str) -> list[str]:
    return [column, f"{column}_low", f"{column}_high"]


def _draw(
    figure: Chart,
    sites: Sequence[str],
    models: Sequence[tuple[str, pd.DataFrame]],
    label: str,
    chance: bool,
) -> None:
    """Each model's table has a value and its interval's ends, by the site's place in `sites`."""
    axes, entries = figure.subplots(), []
    for index, (name, own) in enumerate(models):
        value, low, high = own.to_numpy(float).T
        places = own.index + 0.7 * ((index + 0.5) / len(models) - 0.5)
        axes.hlines(places, low, high, color=colour(index))
        (points,) = axes.plot(value, places, "osD^vPX*"[index], c=colour(index))
        entries.append((points, name))
    if chance:
        axes.axvline(0.5, c="#BBBBBB", ls=":")
    axes.set_yticks(range(len(sites)), [short(site) for site in sites])
    axes.set(xlabel=label, ylim=(len(sites) - 0.5, -0.5))
    if entries:
        legend(figure, entries, columns=max(1, 77 // (max(len(name) for name, _ in models) + 8)))
    else:
        say_empty(axes, "There are no test images")
