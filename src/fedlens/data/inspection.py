"""What fedlens makes of a folder and its sheet, from names and headers alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.data.cases import CASE
from fedlens.data.classes import choose_positive, positive_doubt
from fedlens.data.cohort import read_data, with_cases, with_kind
from fedlens.data.groups import join, patient_keys, patient_numbers
from fedlens.data.images.scan import HeaderScanner
from fedlens.data.manifest_file import FRAMES
from fedlens.data.outcomes import choose_outputs, proposal
from fedlens.data.sources.intake import Intake
from fedlens.errors import listed
from fedlens.params import Params
from fedlens.params.loading import overlay
from fedlens.progress import quiet
from fedlens.storage.moves import within_project
from fedlens.targets.findings import split_findings


@dataclass(frozen=True)
class Inspection:
    params: Params
    intake: Intake
    classes: tuple[str, ...]
    positive: str | None
    doubt: str | None
    """Why two classes have no `positive` one, or which other kind of target they look like."""

    def as_params(self) -> dict[str, Any]:
        """Return the given params, with all that was inferred written out."""
        tree = self.params.model_dump(mode="json", exclude_unset=True)
        if self.positive:
            tree["data"]["positive"] = self.positive
        sites = tree["data"]["sites"]
        tree["data"]["sites"] = {
            name: overlay(site, self.intake.inferred[name]) for name, site in sites.items()
        }
        return within_project(tree)

    def lines(self) -> Iterator[tuple[str, str]]:
        rows, inferred = self.intake.rows, self.intake.inferred.values()
        yield "Layout", listed(list(dict.fromkeys(source["layout"] for source in inferred)))
        for sheet in (source["sheet"] for source in inferred if "sheet" in source):
            columns = {k: v for k, v in sheet.items() if k not in ("encoding", "join_on")}
            yield "Columns", "; ".join(f"{role}: {_names(v)}" for role, v in columns.items())
            yield "Encoding", sheet.get("encoding", "Unicode")
        yield "Images", f"{len(rows):,}: {_counts(rows['format'])}"
        yield "Sites", _counts(rows["site"])
        yield from self._target()
        if (cases := rows[CASE].nunique()) < len(rows) or (rows[FRAMES] > 1).any():
            yield "Cases", f"{cases:,}, from {rows[FRAMES].sum():,} images and frames"
        yield "Groups", _groups(rows)
        given = rows["given"].fillna("drawn by fedlens")
        yield "Splits", _counts(given)
        yield "Masks", f"for {rows['masks'].notna().sum():,} images"
        reasons: dict[str, list[Path]] = {}
        for path, reason in self.intake.left_out.items():
            reasons.setdefault(reason.partition(" (")[0], []).append(path)
        for reason, paths in reasons.items():
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            yield "Left out", f"{paths[0].name}{more}: {reason}"

    def _target(self) -> Iterator[tuple[str, str]]:
        labels, kind = self.intake.rows["label"], self.params.data.target.kind
        if kind == "number":
            low, middle, high = labels.quantile([0, 0.5, 1])
            yield "Number", f"from {low:g} to {high:g}, with a median of {middle:g}"
        elif kind == "multilabel":
            yield "Findings", _counts(labels.map(lambda text: split_findings(text)[0]).explode())
        elif kind == "mask":
            yield "Target", "masks, with the labels " + _counts(labels.str.split("|").explode())
        elif kind == "ordinal":
            yield "Grades", _counts(labels.astype(pd.CategoricalDtype(self.classes)))
        else:
            yield "Classes", _counts(labels)
            yield from (("Target", said) for said in [proposal(self.classes)] if said)
            yield "Positive", self.positive or "not set (data.positive)"


def inspect(params: Params) -> Inspection:
    """Report what fedlens makes of the data, from names and headers.

    No pixel is decoded, so damaged images and duplicates are not found.
    """
    uncropped = {
        n: s.model_copy(update={"crop_margin": None}) for n, s in params.data.sites.items()
    }
    as_read, intake, _ = read_data(params, uncropped, scanner=HeaderScanner)
    data, params = as_read.data, with_kind(params, as_read.data.target.kind)
    classes = choose_outputs(intake.rows["label"], data)
    with quiet():
        positive = choose_positive(classes, data)
    intake = replace(intake, rows=with_cases(intake.rows, data, classes))
    doubt = positive_doubt(classes, data) or (data.target.kind == "classes" and proposal(classes))
    return Inspection(params, intake, classes, positive, doubt or None)


def _names(columns: str | list[str]) -> str:
    return columns if isinstance(columns, str) else listed(columns, 20)


def _counts(column: pd.Series) -> str:
    return listed([f"{name} ({n:,})" for name, n in column.value_counts().sort_index().items()], 20)


def _groups(rows: pd.DataFrame) -> str:
    ids = rows["image_id"]
    by_site = [
        pd.Series(join(ids[site.index].tolist(), *patient_keys(site)), site.index)
        for _, site in rows.groupby("site")
    ]
    groups = join(pd.concat(by_site).sort_index().tolist(), rows["together"], rows["group"])
    count, known = len(set(groups)), rows.assign(group=groups).dropna(subset="patient")
    who = f"{patient_numbers(known).nunique():,} patients" if len(known) else "no patient ids"
    return f"{count:,}, before duplicates are joined ({who})"
