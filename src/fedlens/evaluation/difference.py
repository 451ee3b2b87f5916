"""Two stored runs on the test images that they have in common."""

from dataclasses import dataclass

import pandas as pd

from fedlens.data.groups import join
from fedlens.errors import DataError, listed
from fedlens.experiments.run import Run
from fedlens.metrics.from_rows import RowScores
from fedlens.metrics.intervals import named
from fedlens.metrics.over_seeds import TOO_LITTLE, verdict_from
from fedlens.metrics.tables import ALL_SITES

_SAME_IMAGE = ["digest", "crop", "label"]


@dataclass(frozen=True, repr=False)
class Difference:
    """Two runs on their common test images.

    Attributes:
        table: For each site and all together: the AUCs `first` and `second`, and their paired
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
        scores, sites = first.scores(), ours["site"].unique()
        parts = {site: ours["site"] == site for site in sites if len(sites) > 1}
        rows = [
            {"site": site} | _compared(scores, ours[own], others[own])
            for site, own in (parts | {ALL_SITES: ours["site"].notna()}).items()
        ]
        notes = [
            f"The runs have {len(common):,} test images in common, of {len(tested[0]):,} and "
            f"{len(tested[1]):,}. The p-values are two-sided, and not corrected for their number. "
            "They cover the choice of patients, and not that of the training seed."
        ]
        return cls(pd.DataFrame(rows), notes)

    def __repr__(self) -> str:
        shown = self.table.drop(columns=self.table.filter(regex="^(first|second)_").columns)
        body = shown.to_string(index=False, float_format="{:.3f}".format)
        return "\n".join(["Test AUC", body, *self.notes])


def _tested(run: Run) -> pd.DataFrame:
    """By content, since two runs may name one image differently."""
    rows = run.out_of_fold.query("split in ('test', 'external')").fillna({"crop": ""})
    copy = rows.groupby(_SAME_IMAGE).cumcount().rename("Copy")
    return rows.set_index([*_SAME_IMAGE, copy])


def _compared(scores: RowScores, *tables: pd.DataFrame) -> dict[str, object]:
    pooled = [scores.of(scores.viewed(rows, scores.by_unit.usual)) for rows in tables]
    first, second = (own.estimates["auc"] for own in pooled)
    difference = first - second
    groups = 0 if pd.isna(difference.value) else difference.groups
    verdict = verdict_from(groups, *difference.interval)
    return {
        "test_images": len(tables[0]),
        **named({"first": first, "second": second, "difference": difference}),
        "p_value": float("nan") if verdict == TOO_LITTLE else difference.p_value,
        "verdict": verdict,
    }
