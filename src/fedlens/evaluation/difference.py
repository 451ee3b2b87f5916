"""Two stored runs on the test images that they have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from fedlens.data.groups import join
from fedlens.errors import DataError
from fedlens.experiments.run import Run
from fedlens.metrics.bounds import FEWEST_GROUPS
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.intervals import (
    Estimate,
    gain_of,
    mean_over_sites,
    named,
    rare_classes,
)
from fedlens.metrics.over_seeds import TOO_LITTLE, for_all_sites, verdict_from
from fedlens.metrics.tables import ALL_SITES, gain_notes, left_out_notes
from fedlens.metrics.within_site import holders
from fedlens.targets.metric import Criterion

_SAME_IMAGE = ["digest", "crop", "label"]
_Figures = dict[str, Estimate]


@dataclass(frozen=True, repr=False)
class Difference:
    """Two runs on their common test images.

    Attributes:
        table: For each site, and as their mean: the figures `first` and `second`, and by how much
            the first is better, as their paired `difference`. Each has `_low` and `_high`. Then
            come its `p_value`, and a `verdict` on the first.
        metric: The first run's `evaluate.metric`.
        notes: What a reader of the table should know.
    """

    table: pd.DataFrame
    notes: list[str]
    metric: Criterion

    @classmethod
    def between(cls, first: Run, second: Run) -> "Difference":
        classes, theirs = first.bundle.classes, second.bundle.classes
        targets = (first.bundle.target, second.bundle.target)
        if set(classes) != set(theirs) or len({one.logit_scale for one in targets}) > 1:
            raise DataError(
                f"One run has {targets[0].description}, and the other {targets[1].description}. "
                "Train both with the same data.target and data.relabel."
            )
        tested = [_tested(run) for run in (first, second)]
        if (common := tested[0].index.intersection(tested[1].index)).empty:
            raise DataError(
                "These runs have no test image in common. Train both on the same data with the "
                "same data.split, or score both on other images with fedlens.validate."
            )
        ours, others = (rows.loc[common].reset_index() for rows in tested)
        ours["group"] = join(ours["group"].tolist(), others["group"])
        others[["group", "site", "patient"]] = ours[["group", "site", "patient"]]
        scores, metric = first.scores(), first.metric
        models = (scores, replace(second.scores(), settings=scores.settings))
        own_models = [rows for rows, run in ((ours, first), (others, second)) if run.bundle.clients]
        by_place: dict[str, list[_Figures]] = {}
        rare: dict[str, list[str]] = {}
        for _, part in ours.groupby(holders(ours, *own_models), sort=False):
            site = part["site"].iloc[0]
            by_place.setdefault(site, []).append(_figures(models, part, others.loc[part.index]))
            if scores.target.averages_classes(metric.key):
                rare[site] = sorted({*rare.get(site, ()), *rare_classes(part, scores.target)})
        sites = {site: _mean(parts) for site, parts in by_place.items()}
        judged = sum(_groups(part["difference"]) >= FEWEST_GROUPS for part in sites.values())
        images = ours["site"].value_counts()
        rows = [_row(s, images[s], part, judged) for s, part in sites.items() if len(sites) > 1]
        rows.append(_row(ALL_SITES, len(ours), _mean([*sites.values()]), 1))
        notes = [
            f"The runs have {len(common):,} test images in common, of {len(tested[0]):,} and "
            f"{len(tested[1]):,}. Intervals and two-sided p-values hold for their own row, and "
            "the sites' verdicts hold together. They cover the choice of patients, and not that "
            "of the training seed.",
            *gain_notes(len(sites)),
            *left_out_notes(rare),
        ]
        return cls(pd.DataFrame(rows), notes, metric)

    def __repr__(self) -> str:
        shown = self.table.drop(columns=self.table.filter(regex="^(first|second)_").columns)
        body = shown.to_string(index=False, float_format="{:.3f}".format)
        return "\n".join([f"Test {self.metric.title}", body, *self.notes])


def _tested(run: Run) -> pd.DataFrame:
    """Index the test rows by content, since two runs may name one image differently."""
    rows = run.out_of_fold.query("split in ('test', 'external')").fillna({"crop": ""})
    copy = rows.groupby(_SAME_IMAGE).cumcount().rename("Copy")
    return rows.set_index([*_SAME_IMAGE, copy])


def _figures(models: Sequence[RowScores], *tables: pd.DataFrame) -> _Figures:
    """Let each model decide by its own rule, and judge both as the first is judged."""
    viewed = (one.viewed(rows, one.by_unit.usual) for one, rows in zip(models, tables, strict=True))
    first, second = map(models[0].compared, viewed)
    return {
        "first": first,
        "second": second,
        "difference": gain_of(first, second, models[0].metric),
    }


def _mean(parts: list[_Figures]) -> _Figures:
    return {name: mean_over_sites([part[name] for part in parts]) for name in parts[0]}


def _groups(difference: Estimate) -> float:
    return 0 if pd.isna(difference.value) else difference.groups


def _row(site: str, images: int, figures: _Figures, judged: int) -> dict[str, object]:
    difference = figures["difference"]
    groups = _groups(difference)
    ends = for_all_sites(difference.value, difference.interval, groups, judged)
    verdict = verdict_from(groups, *ends)
    return {
        "site": site,
        "test_images": images,
        **named(figures),
        "p_value": float("nan") if verdict == TOO_LITTLE else difference.p_value,
        "verdict": verdict,
    }
