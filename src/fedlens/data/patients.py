"""Whose image it is."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fedlens.data.names import folded, patient_id, without_zeros
from fedlens.params.source import Source


def patient_of(
    path: Path, source: Source, from_layout: str | None, header: Mapping[str, str]
) -> str | None:
    """From the site's file-name pattern if it has one; else the layout's, or the DICOM header's."""
    if source.names_patients:
        match = re.search(str(source.patient_pattern), path.name)
        return (match[1 if match.re.groups else 0] or None) if match else None
    return from_layout or patient_id(header.get("patient"))


def same_spelling(patients: pd.Series) -> pd.Series:
    """So that P1 and p1 are one patient, and so are 007 and 7."""
    return patients.map(lambda text: without_zeros(folded(text)), na_action="ignore")


def patient_numbers(rows: pd.DataFrame) -> pd.Series:
    """From 0, for rows that all have an id. Ids are per site."""
    return rows.groupby([rows["site"], same_spelling(rows["patient"])]).ngroup()
