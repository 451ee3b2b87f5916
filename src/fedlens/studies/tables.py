"""A study's tables, for people."""

from collections.abc import Sequence

import pandas as pd

from fedlens import __version__
from fedlens.display.table import EstimateCell, Table, on_synthetic
from fedlens.errors import listed
from fedlens.experiments.run import Run
from fedlens.metrics.bounds import FEWEST_GROUPS
from fedlens.metrics.over_seeds import TOO_LITTLE
from fedlens.metrics.tables import left_out_notes, without_too_few
from fedlens.params.studies import Ablation
from fedlens.studies.cells import as_text, short_names
from fedlens.studies.summary import CONVERGED_WITHIN, WITHIN, metrics_in
from fedlens.targets.metric import metric_name

_MOST_CLIENTS = 10
_WITHIN_NOTE = (
    "Within sites: the mean of the sites' own figures, or simulated ones' where each has its own "
    f"model. Differences are of that mean. It leaves out a class or a site with fewer than "
    f"{FEWEST_GROUPS} test groups, if two others have enough."
)


def study_tables(
    settings: Ablation,
    axes: list[str],
    summary: pd.DataFrame,
    results: pd.DataFrame,
    runs: Sequence[Run],
) -> dict[str, Table]:
    origin = on_synthetic(any(run.bundle.synthetic for run in runs))
    name, metric = settings.name, metric_name(settings.metric)
    cells = summary[axes].map(as_text).set_axis(short_names(axes), axis=1)

    def table(title: str, columns: dict[str, object], *notes: str) -> Table:
        rows = pd.concat([cells, pd.DataFrame(columns)], axis=1)
        return Table(f"{name}: {title}{origin}", rows, notes, most_rows=None)

    def means(keys: list[str]) -> pd.DataFrame:
        return results.groupby(axes, sort=False, dropna=False)[keys].mean().reset_index(drop=True)

    within = [f"test {metric} within sites"] if summary[WITHIN].notna().any() else []
    comparison = {
        f"val {metric}": _numbers(summary["validation"], "{:.3f}"),
        "rank": _numbers(summary["rank"], "{:.0f}"),
        **{name: _intervals(summary, WITHIN).where(summary[WITHIN].notna(), "") for name in within},
        f"test {metric}": _intervals(summary, settings.metric),
        "difference": _differences(summary),
        "verdict": summary["verdict"],
    }
    if summary["rank"].isna().all():
        del comparison["rank"]
    costs = {
        metric_name(m): _intervals(summary, m) for m in metrics_in(summary) if m != settings.metric
    } | {
        "trains": _numbers(100 * summary["trainable_share"], "{:.3g}%"),
        "seconds": _numbers(summary["seconds"], "{:,.1f}"),
        "MB": _numbers(summary["bytes"] / 1e6, "{:,.1f}"),
        "converged": _numbers(summary["convergence_round"], "{:.1f}"),
    }
    tables = {
        "comparison": table(
            f"{metric} with 95% intervals",
            comparison,
            *[_WITHIN_NOTE] * len(within),
            *_notes(settings, summary, results, runs),
        ),
        "costs": table(
            "other test metrics, and the cost of a run",
            costs,
            f"Converged: the first round within {CONVERGED_WITHIN} of the run's best validation "
            f"{metric}. Seconds are those of the rounds, without filling the cache.",
        ),
    }
    end = f"/val/{settings.metric}"
    clients = sorted(key for key in results if key.startswith("site/") and key.endswith(end))
    if 0 < len(clients) <= _MOST_CLIENTS:
        columns = {
            k[5 : -len(end)]: _numbers(column, "{:.3f}") for k, column in means(clients).items()
        }
        tables["clients"] = table(f"mean validation {metric} at each client", columns)
    return tables


def site_table(settings: Ablation, axes: list[str], sites: pd.DataFrame, synthetic: bool) -> Table:
    metric = metric_name(settings.metric)
    columns = {
        "images": sites["test_images"],
        f"test {metric}": _intervals(sites, settings.metric),
        "difference": _differences(sites),
        "verdict": sites["verdict"],
    }
    cells = sites[axes].map(as_text).set_axis(short_names(axes), axis=1)
    rows = pd.concat([sites["site"], cells, pd.DataFrame(columns)], axis=1)
    comparisons = int((~sites["verdict"].isin(["reference", "no reference"])).sum())
    title = f"{settings.name}: {metric} at each site{on_synthetic(synthetic)}"
    rare = sites[sites["rare_classes"] != ""].groupby("site")["rare_classes"].first()
    notes = (
        _paired(comparisons),
        *left_out_notes({site: [classes] for site, classes in rare.items()}),
    )
    return Table(title, rows, notes, most_rows=None)


def _differences(summary: pd.DataFrame) -> pd.Series:
    return _intervals(summary, "difference", "+").where(summary["paired_images"] > 0, "")


def _paired(comparisons: int) -> str:
    if comparisons < 2:
        return "Differences are paired."
    return f"Differences are paired, and their intervals hold for all {comparisons} together."


def _notes(
    settings: Ablation, summary: pd.DataFrame, results: pd.DataFrame, runs: Sequence[Run]
) -> list[str]:
    seeds = len(settings.seeds or [0])
    comparisons = int((summary["verdict"] != "reference").sum())
    notes = [
        f"Means over {seeds} seeds. Intervals cover the seeds and the test patients."
        if seeds > 1
        else "One seed: intervals cover the test patients only. Set ablation.seeds to add more.",
        f"{_paired(comparisons)} "
        f"Non-inferior: the interval ends less than {settings.margin:g} below the reference.",
        "Ranks come from validation data alone, among cells that have the same validation images."
        if summary["rank"].notna().any()
        else "Nothing is ranked, since no two cells have a metric on the same validation images.",
    ]
    if (summary["paired_images"] < summary["test_images"]).any():
        notes.append(
            "A difference uses only the images that the cell and its reference both scored."
        )
    if (summary["verdict"] == "not comparable").any():
        notes.append("Not comparable: the reference has other classes, or other test images.")
    if (summary["verdict"] == TOO_LITTLE).any():
        notes.append(f"Too little data: a class has fewer than {FEWEST_GROUPS} test groups.")
    if "fold" in results:
        notes.append(
            "Each image is scored out of fold. One fold's validation images are tested in another, "
            "so the top-ranked cell's test figure is somewhat optimistic."
        )
    if failed := int(results["error"].notna().sum()):
        notes.append(f"{failed} run(s) failed. Their seeds are left out of their cells.")
    if others := sorted({run.bundle.version for run in runs} - {__version__}):
        notes.append(
            f"Runs that fedlens {listed(others)} had finished were not trained again. To train "
            "them with this version, delete the study's folder."
        )
    of_runs = list(dict.fromkeys(note for run in runs for note in run.notes))
    if "fold" in results:  # One fold's test may be too small, and the verdicts count them all.
        of_runs = without_too_few(of_runs)
    return (
        notes
        + of_runs[:5]
        + ([f"{len(of_runs) - 5} more notes are with the runs."] if of_runs[5:] else [])
    )


def _numbers(column: pd.Series, form: str) -> pd.Series:
    return column.map(lambda value: "" if pd.isna(value) else form.format(value))


def _intervals(summary: pd.DataFrame, name: str, sign: str = "") -> pd.Series:
    triples = summary[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
    cells = pd.Series([EstimateCell(*row, sign=sign, digits=3) for row in triples])
    return cells.where(summary["runs"] > 0, "")
