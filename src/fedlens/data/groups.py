"""The group: a patient's images and any duplicates of them. Nothing ever divides one."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from fedlens.data.names import id_key, patient_id, without_zeros, word
from fedlens.params.source import Source
from fedlens.seeds import derive_seed

_ID_PREFIX = re.compile(r"^(patient|pat|pt|p|subject|subj|sub|case|mrn)?(id|no|nr)?(?=\d)")


def patient_of(
    path: Path, source: Source, from_layout: str | None, header: Mapping[str, str]
) -> str | None:
    """Return an image's patient.

    From the site's file-name pattern if it has one; else the layout's, or the DICOM header's.
    """
    if source.names_patients:
        match = re.search(str(source.patient_pattern), path.name)
        return (match[1 if match.re.groups else 0] or None) if match else None
    return from_layout or patient_id(header.get("patient"))


def same_spelling(patients: pd.Series) -> pd.Series:
    """Spell each id one way, so that P007, p-7 and P7 are one patient."""
    return patients.map({text: id_key(text) for text in patients.dropna().unique()}).astype("str")


def patient_keys(rows: pd.DataFrame) -> list[pd.Series]:
    """List the keys under which one site's rows may be one patient's, and so stay together."""
    patient = same_spelling(rows["patient"])
    # `Patient 7` may be `7`, and `123-456` may be `123456`.
    bare = patient.map(lambda text: _ID_PREFIX.sub("", text), na_action="ignore")
    unbroken = rows["patient"].map(lambda text: without_zeros(word(text)), na_action="ignore")
    # An anonymiser may give each image of a study its own patient id, or all studies one UID.
    by_study = patient.groupby(rows["study"])
    is_dummy = (by_study.transform("size") > len(rows) / 3) & (by_study.transform("nunique") > 2)
    return [bare, unbroken.where(unbroken.isin(set(patient))), rows["study"].mask(is_dummy)]


def home_sites(rows: pd.DataFrame) -> pd.Series:
    """Name one site for each patient. An id at two sites is one patient if it is one group."""
    keys = [rows.get("group", rows["site"]), same_spelling(rows["patient"])]
    return rows["site"].groupby(keys).transform("first")


def patient_numbers(rows: pd.DataFrame) -> pd.Series:
    """Number the patients from 0, for rows that all have an id."""
    return rows.groupby([home_sites(rows), same_spelling(rows["patient"])]).ngroup()


STRATUM = "Stratum"
"""What a split keeps in proportion, where the labels are no classes."""


def strata(rows: pd.DataFrame) -> pd.Series:
    return rows[STRATUM if STRATUM in rows else "label"]


class Group(NamedTuple):
    name: str
    size: int
    label: str
    site: str


def join(names: Sequence[str], *keys: Iterable[Hashable]) -> list[str]:
    """Join rows that share a name or any key; each row gets the first name of its set."""
    sets = DisjointSet(names)
    for key in keys:
        first: dict[Hashable, str] = {}
        for name, value in zip(names, key, strict=True):
            if not pd.isna(value):
                sets.merge(name, first.setdefault(value, name))
    leader: dict[str, str] = {}
    for name in sorted(set(names)):
        leader.setdefault(sets[name], name)
    return [leader[sets[name]] for name in names]


def shuffled_groups(rows: pd.DataFrame, seed: int, purpose: str) -> list[Group]:
    """Return the groups, in an order that depends on the seed and not on which others are there.

    A group that has several classes counts as the rarest of them, and one at several sites
    belongs to the site that has most of it.
    """
    frequency = Counter(strata(rows).tolist())
    members: dict[str, list[tuple[str, str]]] = {}
    columns = (rows["group"], strata(rows), rows["site"])
    for name, label, site in zip(*(column.tolist() for column in columns), strict=True):
        members.setdefault(name, []).append((label, site))
    groups = []
    for name, images in members.items():
        labels, sites = zip(*images, strict=True)
        label = min(set(labels), key=lambda label: (frequency[label], label))
        groups.append(Group(name, len(images), label, max(sorted(set(sites)), key=sites.count)))
    return sorted(groups, key=lambda group: derive_seed(seed, group.name, purpose))
