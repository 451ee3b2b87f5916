"""What is wrong or risky in a cohort, found before it becomes a result.

Each part is worked out when it is first asked for, so that training does not wait for it.
"""

from collections.abc import Iterator
from functools import cached_property

import pandas as pd

from fedlens.data.audit.shortcuts import (
    ASSUMED_AUC,
    WIDEST_USEFUL,
    expected_half_width,
    find_shortcuts,
    find_telling_covariates,
    outcomes,
)
from fedlens.data.manifest_file import VIDEO
from fedlens.data.sources.intake import Intake
from fedlens.data.splits import SPLITS
from fedlens.errors import listed
from fedlens.params.data import Data

FEWEST_TEST_GROUPS = 5
_SMALLEST_GIANT, _GIANT_SHARE = 25, 0.2
_ADVICE = {
    "label": "If it is known only after the diagnosis, take it out of data.covariates.",
    "site": "Check that all sites record it, in the same unit and words.",
}


class Audit:
    """What is wrong or risky in a cohort. Each part is worked out when it is first asked for.

    Attributes:
        findings: Sentences that sum up the rest.
        duplicates, conflicts: The paths of each set of copies, and of those whose labels differ.
        shortcuts: How well the site, the format and the size of an image predict its label.
        covariates: How well each of `data.covariates` gives the label, or the site, away.
        precision: The width to expect of each test AUC's interval.
        dropped, cut, skipped: The images and files that are not in the cohort, and why.
        left_out: Every file that is no sample, with its reason.
    """

    def __init__(
        self,
        manifest: pd.DataFrame,
        as_read: pd.DataFrame,
        dropped: pd.DataFrame,
        intake: Intake,
        data: Data,
        cut: pd.DataFrame,
    ) -> None:
        self._manifest, self._as_read = manifest, as_read
        self._data, self._folds = data, data.split.folds
        self.dropped = dropped[["path", "site", "label", "patient", "group", "split", "leaks_into"]]
        """Images left out because their group is also in a more held-out split."""
        self.cut = cut[["path", "site", "label", "patient", "group"]]
        """Training images that `data.split.train_images` left out."""
        self.skipped = intake.skipped
        """What `data.skip` left out, with the reason for each."""
        self._cautions, self._left_out = intake.cautions, intake.left_out

    @cached_property
    def left_out(self) -> pd.DataFrame:
        """The files under the sites' folders that are not in the manifest, with their reasons."""
        reasons = {str(path): reason for path, reason in self._left_out.items()}
        reasons |= dict.fromkeys(self.dropped["path"], "its group is in a more held-out split")
        reasons |= dict.fromkeys(self.cut["path"], "data.split.train_images leaves it out")
        return pd.DataFrame(sorted(reasons.items()), columns=["path", "reason"])

    @cached_property
    def duplicate_rows(self) -> list[pd.DataFrame]:
        """Each set of copies, dropped ones too: label conflicts first, then those across sites."""
        rows = self._as_read.dropna(subset="duplicate")
        sets = rows[rows.duplicated("duplicate", keep=False)].groupby("duplicate", sort=False)
        return sorted(
            (copies for _, copies in sets),
            key=lambda copies: (copies["label"].nunique() == 1, copies["site"].nunique() == 1),
        )

    @cached_property
    def duplicates(self) -> list[list[str]]:
        """The paths of each set of identical or nearly identical images. A set is in one group."""
        return [rows["path"].tolist() for rows in self.duplicate_rows]

    @cached_property
    def conflicts(self) -> list[list[str]]:
        """The sets of duplicates that carry more than one label."""
        return [r["path"].tolist() for r in self.duplicate_rows if r["label"].nunique() > 1]

    @cached_property
    def shortcuts(self) -> pd.DataFrame:
        """How well the site, the file format and the image size each predict the label."""
        return find_shortcuts(self._manifest)

    @cached_property
    def covariates(self) -> pd.DataFrame:
        """The `auc` with which each `covariate` tells the label or the site, which it `gives`."""
        return find_telling_covariates(self._manifest, self._data.covariates)

    @cached_property
    def precision(self) -> pd.DataFrame:
        """The half-width to expect of each test AUC's interval, as split and cross-validated."""
        shared = self._manifest[self._manifest["split"].isin(SPLITS)]
        external = self._manifest[self._manifest["split"] == "external"]
        rows = []
        for name, own in (*shared.groupby("client"), ("all sites", shared)):
            test = own[own["split"] == "test"]
            rows.append((name, test["group"].nunique(), *map(expected_half_width, (test, own))))
        for name, own in external.groupby("site"):
            rows.append(
                (f"{name} (external)", own["group"].nunique(), *[expected_half_width(own)] * 2)
            )
        return pd.DataFrame(rows, columns=["site", "test_groups", "as_split", "cross_validated"])

    @cached_property
    def findings(self) -> list[str]:
        """Sentences for the reader. They name sites and classes, and never a path or an id."""
        return [*self._cautions, *self._on_duplicates(), *self._on_groups(), *self._on_evaluation()]

    @cached_property
    def label_leaks(self) -> list[str]:
        """The findings of what tells the label without any sign of disease."""
        return [
            *(
                f"Shortcut: {name} alone predicts '{label}' with AUC {auc:.2f}. A model can score "
                "that much without seeing any disease."
                for name, label, auc, alarming in self.shortcuts.itertuples(index=False)
                if alarming
            ),
            *self._on_covariates("label"),
        ]

    def _on_covariates(self, what: str) -> Iterator[str]:
        for name, gives, value, auc, alarming in self.covariates.itertuples(index=False):
            if alarming and gives == what:
                yield f"The covariate '{name}' gives the {gives} away: " + (
                    f"alone, it tells '{value}' with AUC {auc:.2f}. {_ADVICE[gives]}"
                )

    def __repr__(self) -> str:
        return "\n- ".join([f"Audit: {len(self.findings)} finding(s)", *self.findings])

    def _on_duplicates(self) -> Iterator[str]:
        if sets := self.duplicate_rows:
            identical = self._as_read["digest"].duplicated(keep=False) & ~self._as_read["blank"]
            across = sum(rows["site"].nunique() > 1 for rows in sets)
            yield (
                f"{sum(map(len, sets)):,} images are duplicates ({identical.sum():,} of them "
                f"identical files), in {len(sets):,} set(s); {across:,} span sites. Each set is "
                "kept in one group: see audit.duplicates."
            )
        for site, videos in self._as_read[VIDEO].dropna().groupby(self._as_read["site"]):
            yield (
                f"At {site}, {len(videos):,} numbered images look like the frames of "
                f"{videos.nunique():,} video(s). Each is kept in one group. If they are not, give "
                "patient ids; to split by frame anyway, set data.duplicates=exact."
            )
        if self.conflicts:
            yield (
                f"{len(self.conflicts):,} set(s) of duplicates have conflicting labels, so some "
                "label in each is wrong: see audit.conflicts, and correct the manifest."
            )
        if blank := int(self._as_read["blank"].sum()):
            yield f"{blank:,} images are blank. Check the files, or a DICOM window."
        if self.skipped:
            yield f"data.skip left out {len(self.skipped):,} files or rows: see audit.skipped."

    def _on_groups(self) -> Iterator[str]:
        manifest = self._manifest
        if len(self.dropped):
            yield (
                f"{self.dropped['group'].nunique():,} patients or duplicates were in more than one "
                f"split. Their {len(self.dropped):,} less held-out images are dropped: see "
                "audit.dropped."
            )
        if len(self.cut):
            yield f"data.split.train_images left out {len(self.cut):,} images: see audit.cut."
        if anonymous := manifest.loc[manifest["patient"].isna(), "site"].unique().tolist():
            yield (
                f"No patient ids at {listed(anonymous)}: two images of one person can land on "
                "both sides of the split, which flatters the test figures. Give them with a "
                "sheet, patient_pattern or levels."
            )
        for site, rows in manifest.groupby("site", sort=False):
            largest = int(rows["group"].value_counts().max())
            if largest > max(_SMALLEST_GIANT, _GIANT_SHARE * len(rows)):
                yield (
                    f"One group holds {largest:,} of the {len(rows):,} images at {site}. Check for "
                    "a placeholder patient id, or a picture that many patients share."
                )

    def _on_evaluation(self) -> Iterator[str]:
        manifest = self._manifest
        tested = manifest["split"].isin((*(SPLITS if self._folds else ["test"]), "external"))
        counts = (
            manifest["group"].where(tested).groupby(one).nunique() for one in outcomes(manifest)
        )
        groups = (pair for count in counts for pair in count.items())
        if rare := [f"{name} ({n})" for name, n in groups if n < FEWEST_TEST_GROUPS]:
            yield (
                f"Too few test groups to evaluate: {listed(rare)}. Merge classes with "
                "data.relabel, or test on more."
            )
        yield from self.label_leaks
        yield from self._on_covariates("site")
        overall = self.precision[self.precision["site"] == "all sites"].iloc[-1]
        if self._data.target.has_auc and not self._folds and overall["as_split"] > WIDEST_USEFUL:
            yield (
                f"The test interval will be wide: about ±{overall['as_split']:.2f} around an AUC "
                f"of {ASSUMED_AUC}. Cross-validation (data.split.folds=5) would bring it to "
                f"±{overall['cross_validated']:.2f}."
            )
