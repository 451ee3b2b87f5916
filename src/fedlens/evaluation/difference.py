"""Two stored runs on the test images that they have in common."""

from dataclasses import dataclass

import pandas as pd

from fedlens.data.groups import join
from fedlens.errors import DataError, listed
from fedlens.experiments.run import Run
from fedlens.metrics.bounds import FEWEST_GROUPS
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.intervals import (
    Estimate,
    mean_over_sites,
    named,
    rare_classes,
    without_rare_classes,
)
from fedlens.metrics.over_seeds import TOO_LITTLE, for_all_sites, verdict_from
from fedlens.metrics.tables import ALL_SITES, gain_notes, left_out_notes
from fedlens.metrics.within_site import holders

_SAME_IMAGE = ["digest", "crop", "label"]
_Aucs = dict[str, Estimate]


@dataclass(frozen=True, repr=False)
class Difference:
    """Two runs on their common test images.

    Attributes:
        table: For each site, and as their mean: the AUCs `first` and `second`, and their paired
            `difference`, each with `_low` and `_high`; its `p_value`; and a `verdict` on the first.
        notes: What a reader of the table should know.
    """

    table: pd.DataFrame
    notes: list[str]

    @classmethod
    def between(cls, first: Run, second: Run) -> "Difference":
        classes, theirs = first.bundle.classes, second.bundle.classes
        if set(classes) != set(theirs):
            raise DataError(
                f"One run has the classes {listed(classes)}, and the other {listed(theirs)}. "
                "Train both with the same data.relabel."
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
        scores = first.scores()
        own_models = [rows for rows, run in ((ours, first), (others, second)) if run.bundle.clients]
        by_place: dict[str, list[_Aucs]] = {}
        rare: dict[str, list[str]] = {}
        for _, part in ours.groupby(holders(ours, *own_models), sort=False):
            site = part["site"].iloc[0]
            by_place.setdefault(site, []).append(_aucs(scores, part, others.loc[part.index]))
            rare[site] = sorted({*rare.get(site, ()), *rare_classes(part)})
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
        return cls(pd.DataFrame(rows), notes)

    def __repr__(self) -> str:
        shown = self.table.drop(columns=self.table.filter(regex="^(first|second)_").columns)
        body = shown.to_string(index=False, float_format="{:.3f}".format)
        return "\n".join(["Test AUC", body, *self.notes])


def _tested(run: Run) -> pd.DataFrame:
    """Index the test rows by content, since two runs may name one image differently."""
    rows = run.out_of_fold.query("split in ('test', 'external')").fillna({"crop": ""})
    copy = rows.groupby(_SAME_IMAGE).cumcount().rename("Copy")
    return rows.set_index([*_SAME_IMAGE, copy])


def _aucs(scores: RowScores, *tables: pd.DataFrame) -> _Aucs:
    viewed = (without_rare_classes(scores.viewed(rows, scores.by_unit.usual)) for rows in tables)
    first, second = (scores.of(rows).estimates["auc"] for rows in viewed)
    return {"first": first, "second": second, "difference": first - second}


def _mean(parts: list[_Aucs]) -> _Aucs:
    return {name: mean_over_sites([part[name] for part in parts]) for name in parts[0]}


def _groups(difference: Estimate) -> float:
    return 0 if pd.isna(difference.value) else difference.groups


def _row(site: str, images: int, aucs: _Aucs, judged: int) -> dict[str, object]:
    difference = aucs["difference"]
    groups = _groups(difference)
    ends = for_all_sites(difference.value, difference.interval, groups, judged)
    verdict = verdict_from(groups, *ends)
    return {
        "site": site,
        "test_images": images,
        **named(aucs),
        "p_value": float("nan") if verdict == TOO_LITTLE else difference.p_value,
        "verdict": verdict,
    }
