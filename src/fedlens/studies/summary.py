"""A study's cells: means with intervals, paired differences, and ranks on validation data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedlens.experiments.run import Run
from fedlens.metrics.from_rows import pooled_rows
from fedlens.metrics.intervals import gain_of, rare_classes, without_rare_classes
from fedlens.metrics.over_seeds import OverSeeds
from fedlens.metrics.within_site import holders
from fedlens.params import Params
from fedlens.params.studies import Ablation
from fedlens.studies.cells import Cell
from fedlens.targets.findings import LABEL_OF
from fedlens.targets.metric import Criterion
from fedlens.targets.target import Target

_OF_CLASSES = ("auc", "accuracy", "f1_macro")
COSTS = {
    "trainable_share": "model/trainable_share",
    "seconds": "seconds",
    "bytes": "bytes",
    "convergence_round": "convergence_round",
}
WITHIN = "within_sites"
"""The column for the mean of the sites' own `ablation.metric`, which differences are of."""
CONVERGED_WITHIN = 0.01

MOST_SITES = 12


def training_seconds(run: Run) -> float:
    """Return the time without filling the cache, which the first cell does for the others."""
    return run.metrics["seconds"] - run.history.filter(["cache_seconds"]).to_numpy().sum()


def metrics_and_costs(run: Run, metric: str) -> dict[str, float]:
    """Return its metrics, its costs, and the first round that is near its best."""
    judged = run.bundle.target.criterion(run.params.evaluate, metric)
    curve = run.history.set_index("round").get(f"val/{judged.key}", pd.Series(dtype=float))
    best = (curve := judged.sign * curve).max()
    near = curve.index[curve >= best - CONVERGED_WITHIN * judged.unit(best)]
    # A baseline's messages exist in the simulation only.
    sent = run.metrics["bytes/down"] + run.metrics["bytes/up"]
    return run.metrics | {
        "bytes": sent if run.params.train.federates else np.nan,
        "seconds": training_seconds(run),
        "convergence_round": near[0] if len(near) else np.nan,
    }


@dataclass(frozen=True)
class CellRuns:
    by_seed: Mapping[int, Sequence[Run]]
    """Only the seeds whose folds have all finished."""
    site: str | None = None
    """Judge it on this site's test or external images alone."""

    @cached_property
    def runs(self) -> list[Run]:
        return [run for runs in self.by_seed.values() for run in runs]

    @cached_property
    def scored(self) -> dict[int, pd.DataFrame]:
        """The scored rows of each seed, with the folds put together."""
        return {
            seed: pd.concat(scored_rows(run.scored(), run.params, self.site) for run in runs)
            for seed, runs in self.by_seed.items()
        }

    @cached_property
    def sites(self) -> set[str]:
        return {site for run in self.runs for site in held_out(run.predictions)["site"]}

    @property
    def resamples(self) -> int:
        return self.runs[0].params.evaluate.resamples

    @cached_property
    def images(self) -> pd.DataFrame:
        """The label, group, site and client of each scored image."""
        rows = next(iter(self.scored.values())).drop_duplicates("image_id")
        return rows.set_index("image_id").filter(regex=f"^(label|group|site|client|{LABEL_OF}.+)$")

    @property
    def target(self) -> Target:
        return self.runs[0].bundle.target

    def criterion(self, metric: str) -> Criterion:
        return self.target.criterion(self.runs[0].params.evaluate, metric)

    def shown_metrics(self, metric: str) -> list[str]:
        """Return the keys of a few usual metrics, with that of this one."""
        usual = _OF_CLASSES if self.target.kind == "classes" else self.target.headline_metrics[:3]
        return [*dict.fromkeys([*usual, self.criterion(metric).key])]

    @cached_property
    def validation_images(self) -> frozenset[tuple[str, str]]:
        rows = pd.concat(run.predictions.query("split == 'val'") for run in self.runs)
        return frozenset(zip(rows["image_id"], rows["label"], strict=True))

    def validation(self, metric: str) -> float:
        return float(np.mean([run.metrics.get(f"val/{metric}", np.nan) for run in self.runs]))

    def over_seeds(
        self, seeds: Sequence[int], images: pd.DataFrame, resamples: int
    ) -> dict[str, OverSeeds]:
        """Return each metric on some `images`, with their groups and known labels."""
        settings, by_seed = (
            self.runs[0].params.evaluate.model_copy(update={"resamples": resamples}),
            [],
        )
        for seed in seeds:
            rows = self.scored[seed][self.scored[seed]["image_id"].isin(images.index)]
            theirs = images.filter(regex=f"^(group$|{LABEL_OF})").items()
            rows = rows.assign(**{name: rows["image_id"].map(column) for name, column in theirs})
            by_seed.append(pooled_rows(rows, self.target, settings).estimates)
        groups = images["group"].nunique()
        return {m: OverSeeds([of_seed[m] for of_seed in by_seed], groups) for m in by_seed[0]}

    def within_sites(
        self, seeds: Sequence[int], parts: Sequence[pd.DataFrame], resamples: int, metric: str
    ) -> list[OverSeeds]:
        """Return the metric in each part of `by_site`."""
        return [self.over_seeds(seeds, part, resamples)[metric] for part in parts]


def by_site(
    images: pd.DataFrame, metric: str, target: Target, *cells: CellRuns
) -> list[pd.DataFrame]:
    """Return the parts of these images within which the cells are compared."""
    dealt = (cell.images.loc[images.index] for cell in cells if cell.runs[0].bundle.clients)
    parts = [part for _, part in images.groupby(holders(images, *dealt))]
    return [without_rare_classes(part, target, metric) for part in parts]


def summarize(
    settings: Ablation, finished: Mapping[Cell, CellRuns], reference_of: Mapping[Cell, Cell]
) -> pd.DataFrame:
    """Return one row for each cell, in order."""
    comparisons = sum(cell is not reference for cell, reference in reference_of.items())
    ranks, rows = rank(settings.metric, finished), []
    personal = [cell_runs for cell_runs in finished.values() if cell_runs.runs[0].bundle.clients]
    for cell, reference in reference_of.items():
        row: dict[str, Any] = {**cell.labels, "runs": 0, "verdict": "failed"}
        if cell_runs := finished.get(cell):
            row |= _describe(cell_runs, settings.metric) | {"rank": ranks.get(cell, np.nan)}
            row |= _mean_within(cell_runs, personal, settings.metric)
            row |= compare(cell_runs, finished.get(reference), settings, comparisons)
        rows.append(row)
    ends = ("", "_low", "_high")
    of_cells = (name for one in finished.values() for name in one.shown_metrics(settings.metric))
    shown = list(dict.fromkeys(of_cells)) or [*dict.fromkeys([*_OF_CLASSES, settings.metric])]
    columns = [
        *next(iter(reference_of)).labels,
        "runs", "test_images", "validation", "rank",
        *(name + end for name in (*shown, WITHIN, "difference") for end in ends),
        "paired_images", "verdict", *COSTS,
    ]  # fmt: skip
    return pd.DataFrame(rows, columns=columns)


def metrics_in(summary: Iterable[str]) -> list[str]:
    """Return the metrics among a summary's columns."""
    names = (name.removesuffix("_low") for name in summary if name.endswith("_low"))
    return [name for name in names if name not in (WITHIN, "difference")]


def rank(metric: str, finished: Mapping[Cell, CellRuns]) -> dict[Cell, int]:
    """Rank the cells that have the same validation images. The lower loss breaks a tie."""
    rivals: dict[object, list[Cell]] = {}
    for cell, cell_runs in finished.items():
        if not np.isnan(cell_runs.validation(metric)):
            rivals.setdefault(cell_runs.validation_images, []).append(cell)

    def worth(cell: Cell) -> tuple[float, float]:
        cell_runs = finished[cell]
        value = cell_runs.criterion(metric).sign * cell_runs.validation(metric)
        return -round(value, 9), round(cell_runs.validation("loss"), 9)

    ranked = ({cell: worth(cell) for cell in cells} for cells in rivals.values() if len(cells) > 1)
    return {
        cell: 1 + sum(other < cell_runs for other in worths.values())
        for worths in ranked
        for cell, cell_runs in worths.items()
    }


def levels(cell_runs: CellRuns, metric: str) -> dict[str, Any]:
    row: dict[str, Any] = {"runs": len(cell_runs.runs), "test_images": len(cell_runs.images)}
    by_name = cell_runs.over_seeds([*cell_runs.by_seed], cell_runs.images, cell_runs.resamples)
    for name in cell_runs.shown_metrics(metric):
        level = by_name[name]
        row[name], row[f"{name}_low"], row[f"{name}_high"] = level.mean, *level.share_interval()
    return row


def _mean_within(
    cell_runs: CellRuns, personal: Sequence[CellRuns], metric: str
) -> dict[str, float]:
    """Clients count as sites where a cell with the same clients has a model for each."""
    alike = [
        other for other in personal if other.images["client"].equals(cell_runs.images["client"])
    ]
    parts = by_site(cell_runs.images, metric, cell_runs.target, *alike[:1])
    if len(parts[0]) == len(cell_runs.images):  # It would repeat the pooled figure.
        return {}
    over_sites = OverSeeds.over_sites(
        cell_runs.within_sites([*cell_runs.by_seed], parts, cell_runs.resamples, metric)
    )
    low, high = over_sites.share_interval()
    return {WITHIN: over_sites.mean, f"{WITHIN}_low": low, f"{WITHIN}_high": high}


def _describe(cell_runs: CellRuns, metric: str) -> dict[str, Any]:
    row = levels(cell_runs, metric) | {"validation": cell_runs.validation(metric)}
    metrics = pd.DataFrame(metrics_and_costs(run, metric) for run in cell_runs.runs)
    return row | {name: metrics[key].mean() for name, key in COSTS.items()}


def compare(
    cell_runs: CellRuns, other: CellRuns | None, settings: Ablation, comparisons: int
) -> dict[str, Any]:
    """Compare two cells within sites, on the images and with the seeds that both have."""
    if other is None or other is cell_runs:
        return {"verdict": "no reference" if other is None else "reference"}
    theirs = other.images[
        other.images["label"] == cell_runs.images["label"].reindex(other.images.index)
    ]
    seeds = [[seed for seed in cell_runs.by_seed if seed in other.by_seed]] * 2
    if len(cell_runs.by_seed) == len(other.by_seed) == 1:  # The seed may be the axis.
        seeds = [list(cell_runs.by_seed), list(other.by_seed)]
    same_classes = set(cell_runs.runs[0].bundle.classes) == set(other.runs[0].bundle.classes)
    if not (
        len(theirs) and seeds[0] and same_classes and cell_runs.target.kind == other.target.kind
    ):
        return {"verdict": "not comparable"}
    parts = by_site(theirs, settings.metric, other.target, cell_runs, other)
    ours, reference = (
        cell.within_sites(chosen, parts, other.resamples, settings.metric)
        for cell, chosen in zip((cell_runs, other), seeds, strict=True)
    )
    pairs, metric = zip(ours, reference, strict=True), other.criterion(settings.metric)
    difference = OverSeeds.over_sites([gain_of(*pair, metric) for pair in pairs])
    low, high = difference.interval(comparisons)
    return {
        "difference": difference.mean,
        "difference_low": low,
        "difference_high": high,
        "paired_images": len(theirs),
        "verdict": difference.verdict(comparisons, settings.margin),
    }


def summarize_sites(
    settings: Ablation, finished: Mapping[Cell, CellRuns], reference_of: Mapping[Cell, Cell]
) -> pd.DataFrame:
    """Return a row for each site and cell that scored it. None with one site, or with too many."""
    sites = sorted({site for cell_runs in finished.values() for site in cell_runs.sites})
    views = {
        (site, cell): replace(cell_runs, site=site)
        for site in (sites if 1 < len(sites) <= MOST_SITES else [])
        for cell, cell_runs in finished.items()
        if site in cell_runs.sites
    }
    comparisons = sum(
        cell is not reference_of[cell] and (site, reference_of[cell]) in views
        for site, cell in views
    )
    rows = [
        {"site": site, **cell.labels, "cell": cell.name, **levels(cell_runs, settings.metric)}
        | compare(cell_runs, views.get((site, reference_of[cell])), settings, comparisons)
        | {
            "rare_classes": ", ".join(rare_classes(cell_runs.images, cell_runs.target))
            * cell_runs.target.averages_classes(settings.metric)
        }
        for (site, cell), cell_runs in views.items()
    ]
    table = pd.DataFrame(rows)
    differences = ["difference", "difference_low", "difference_high", "paired_images"]
    return table.reindex(columns=list(dict.fromkeys([*table.columns, *differences])))


def held_out(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["split"].isin(["test", "external"])]


def scored_rows(table: pd.DataFrame, params: Params, site: str | None = None) -> pd.DataFrame:
    """Return the rows of the held-out site; or else the test split; or else external sets."""
    if site is not None:
        return held_out(table[table["site"] == site])
    external = table[table["split"] == "external"]
    if params.data.hold_out:
        return external[external["site"] == params.data.hold_out]
    test = table[table["split"] == "test"]
    return test if len(test) else external
