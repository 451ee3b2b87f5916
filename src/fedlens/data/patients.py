"""Whose image it is."""

import re
from collections.abc import Mapping
from pathlib import Path

from fedlens.data.names import patient_id
from fedlens.params.source import Source


def patient_of(
    path: Path, source: Source, from_layout: str | None, header: Mapping[str, str]
) -> str | None:
    """From the site's file-name pattern if it has one; else the layout's, or the DICOM header's."""
    if source.patient_pattern:
        match = re.search(source.patient_pattern, path.name)
        return (match[1 if match.re.groups else 0] or None) if match else None
    return from_layout or patient_id(header.get("patient"))
