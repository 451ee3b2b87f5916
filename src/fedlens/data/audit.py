"""What is wrong or risky in a cohort, found before it becomes a result."""

from dataclasses import dataclass

import pandas as pd

from fedlens.errors import listed


@dataclass(frozen=True)
class Audit:
    duplicates: list[list[str]]
    """Sets of files with the same content. Each set lies in one group."""
    findings: list[str]
    """Sentences for the reader. They hold counts and site names, never a path or an id."""


def audit_cohort(manifest: pd.DataFrame) -> Audit:
    copies = manifest[manifest.duplicated("digest", keep=False)].groupby("digest")
    duplicates = [rows["path"].tolist() for _, rows in copies]
    findings = []
    if duplicates:
        conflicts = int((copies["label"].nunique() > 1).sum())
        findings.append(
            f"{sum(map(len, duplicates))} files are identical to another, in {len(duplicates)} "
            f"set(s), {conflicts} with conflicting labels. Each set stays in one split."
        )
    if anonymous := manifest.loc[manifest["patient"].isna(), "site"].unique().tolist():
        findings.append(
            f"No patient ids at {listed(anonymous)}: two images of one person can land on both "
            "sides of the split, which flatters the test figures."
        )
    return Audit(duplicates, findings)
