"""From the text of each label to what `data.target` makes of it."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from fedlens.data.classes import choose_classes, one_spelling, require_known, sure_positive
from fedlens.data.encoding import numbers_in, plain_cells, require_numbers
from fedlens.data.groups import STRATUM
from fedlens.data.names import same_name
from fedlens.data.sources.mask_labels import labels_in
from fedlens.errors import DataError, listed
from fedlens.params.data import Data
from fedlens.progress import log
from fedlens.targets.findings import LABEL_OF, NO_FINDING, any_of, findings_text, split_findings
from fedlens.targets.masks import is_measure
from fedlens.targets.number import OUTPUT

_SEVERITIES = [
    r"no|none|normal|absent|healthy", "minimal", "mild", "low", "moderate|intermediate",
    "high", "severe", "very severe|proliferat(iv)?e|advanced",
]  # fmt: skip
_NO_GRADE = r"no grade| (data|gradable|image|label|result|quality|normal)"
_ROMAN = ("0", "i", "ii", "iii", "iv", "v", "vi")
_MOST_GRADES = 20
_QUARTERS, _GROUPS_IN_A_STRATUM = 4, 20


def spelt_alike(labels: pd.Series, data: Data) -> pd.Series:
    """Give each class or finding one spelling, or read the labels as numbers."""
    preferred = (*(data.classes or ()), data.positive, *data.relabel.values())
    if data.target.is_exclusive:
        return one_spelling(labels, preferred)
    if data.target.kind == "mask":
        return labels
    if data.target.kind == "number":
        numbers = require_numbers(plain_cells(labels, "the label"), "the label")
        if numbers.hasnans:
            raise DataError(
                f"'{labels[numbers.isna()].iloc[0]}' is no number. Leave such a label empty, and "
                "set data.skip=[unmatched]."
            )
        return numbers
    parts = {text: split_findings(text) for text in labels.unique()}
    names = pd.Series(
        [name for sides in parts.values() for side in sides for name in side], dtype="str"
    )
    spelling = dict(zip(names, one_spelling(names, preferred), strict=True))
    return labels.map(
        {
            text: findings_text(*(sorted({spelling[name] for name in side}) for side in sides))
            for text, sides in parts.items()
        }
    )


def classes_in(labels: pd.Series, data: Data) -> tuple[str, ...]:
    """Return the classes, grades or findings that these labels have, in alphabetical order."""
    if data.target.kind == "number":
        return (OUTPUT,)
    if data.target.kind == "mask":
        return labels_in(labels)
    present = set(labels)
    if data.target.kind == "multilabel":
        present = {name for text in present for name in split_findings(text)[0]}
    return tuple(sorted(present, key=str.casefold))


def choose_outputs(labels: pd.Series, data: Data) -> tuple[str, ...]:
    """Return the names of the head's outputs, in order."""
    present, kind = classes_in(labels, data), data.target.kind
    if kind == "number":
        if labels.nunique() < 2:
            raise DataError(f"Every label is {labels.iloc[0]:g}. Name another data.target.columns.")
        return present
    if kind == "mask":
        return _mask_labels(present, data)
    if kind == "multilabel":
        require_known(data.classes or (), present, "data.target.columns")
        if len(present) < 2:
            raise DataError(
                f"The labels name {len(present)} finding(s), and multilabel needs two. Name their "
                "columns in data.target.columns, or choose one with the sheet's `finding`."
            )
        return data.classes or present
    if "kind" not in data.target.model_fields_set and not data.classes and _is_measured(present):
        raise DataError(
            f"The labels are {len(present):,} different numbers, such as {listed(present, 4)}. To "
            "predict them, set data.target.kind=number. For so many classes, set it to classes."
        )
    classes = choose_classes(present, data)
    return in_order(classes, data) if kind == "ordinal" else classes


def _mask_labels(present: tuple[str, ...], data: Data) -> tuple[str, ...]:
    if not present:
        raise DataError("Every mask is empty. Check the masks, and data.relabel.")
    if unlisted := set(present) - set(data.classes or present):
        raise DataError(
            f"The masks have {listed(sorted(unlisted))}, which data.classes leaves out. List every "
            f"label, or make one ground, as in data.relabel.{min(unlisted)}=null."
        )
    kept = {*filter(None, data.relabel.values())}
    if lacking := [name for name in (*(data.classes or ()), *kept) if name not in present]:
        raise DataError(
            f"No mask has '{lacking[0]}': they have {listed(present, 20)}. Correct data.classes or "
            "data.relabel."
        )
    return data.classes or present


def in_order(grades: Sequence[str], data: Data) -> tuple[str, ...]:
    if not (order := data.classes or natural_order(grades)):
        raise DataError(
            f"The order of the grades {listed(grades, 20)} is not plain. Give it from the lowest "
            "up, as in data.target.order=[none,mild,severe]. Drop any that means unknown, as in "
            "data.relabel.9=null."
        )
    return order


def natural_order(names: Collection[str]) -> tuple[str, ...] | None:
    """Sort names that count up, as `G1` and `stage II` do, or that are degrees of severity."""
    for rank in (_by_number, _by_numeral, _by_severity):
        ranks = {name: rank(same_name(name)) for name in names}
        if None not in ranks.values() and len(set(ranks.values())) == len(names):
            if _has_a_code(sorted(place or 0 for place in ranks.values())):
                return None
            return tuple(sorted(names, key=lambda name: ranks[name] or 0))
    return None


def _has_a_code(grades: Sequence[float]) -> bool:
    """Return whether a lone -1, or a 9 far above the rest, may stand for an unknown grade."""
    is_apart = len(grades) > 1 and grades[-1] in (9, 99, 999) and grades[-1] > grades[-2] + 2
    return is_apart or sum(grade < 0 for grade in grades) == 1


def _by_number(name: str) -> float | None:
    found = re.fullmatch(r"[^\d-]*(?:(?<=\w)-)?(-?\d+(?:\.\d+)?)([a-c]?)(?:[ _-]\D*)?", name)
    return float(found[1]) + " abc".index(found[2] or " ") / 1000 if found else None


def _by_numeral(name: str) -> float | None:
    return _ROMAN.index(last) if (last := name.rpartition(" ")[2]) in _ROMAN else None


def _by_severity(name: str) -> float | None:
    matches = (at for at, words in enumerate(_SEVERITIES) if re.match(rf"({words})\b", name))
    return None if re.search(_NO_GRADE, name) else next(matches, None)


def _is_measured(present: Collection[str]) -> bool:
    cells = pd.Series(list(present), dtype="str").str.replace(",", ".")
    return len(present) > _MOST_GRADES and bool(numbers_in(cells).notna().all())


def proposal(classes: Sequence[str]) -> str | None:
    """Say which other kind of target these classes look like."""
    if len(classes) > 2 and (order := natural_order(classes)):
        return (
            f"They look like grades, in the order {listed(order, 20)}. If they are, add "
            "data.target.kind=ordinal."
        )
    return None


def by_case(labels: pd.Series, case: pd.Series, data: Data, classes: Sequence[str]) -> pd.Series:
    """Give a case's images its label: the worst grade, any finding or positive, or the mean."""
    if not (differs := labels.groupby(case).transform("nunique") > 1).any():
        return labels
    cases, kind = labels[differs].groupby(case[differs]), data.target.kind
    if kind == "number":
        return labels.mask(differs, cases.transform("mean"))
    if kind == "multilabel":
        return labels.mask(differs, cases.transform(any_of))
    if kind == "ordinal":
        order = in_order(classes, data)
        return labels.mask(differs, cases.transform(lambda own: max(own, key=order.index)))
    positive = data.positive or sure_positive(classes)
    if len(
        unsettled := labels[differs][
            ~cases.transform(lambda own: positive in set(own)).astype(bool)
        ]
    ):
        raise DataError(
            f"The images of {case[unsettled.index].nunique():,} case(s) have different classes, "
            f"such as {listed(sorted(set(unsettled)), 3)}. Give each case one, name the class that "
            "prevails in data.positive, or set data.target.kind to ordinal or multilabel."
        )
    return labels.mask(differs, positive)


def with_outcomes(rows: pd.DataFrame, data: Data) -> pd.DataFrame:
    """Add each finding's column, and the strata of a split where the labels are no classes."""
    if data.target.is_exclusive:
        return rows
    if data.target.kind == "mask":
        users = [name for name in rows if is_measure(name)]
        return rows.rename(columns={name: f"sheet_{name}" for name in users})
    if data.target.kind == "multilabel":
        users = [name for name in rows if name.startswith((LABEL_OF, "prediction_"))]
        rows = rows.rename(columns={name: f"sheet_{name}" for name in users})
    one_site = _with_findings if data.target.kind == "multilabel" else _with_quarters
    rows = pd.concat(one_site(own, data) for _, own in rows.groupby("site")).sort_index()
    for site, known in rows.filter(regex=f"^{LABEL_OF}").groupby(rows["site"]).count().iterrows():
        if unknown := [name.removeprefix(LABEL_OF) for name in known.index[known == 0]]:
            remedy = "" if data.classes else " If it found none, list all findings in data.classes."
            log.warning(f"Site '{site}' says nothing of {listed(unknown)}, unknown there.{remedy}")
    return rows


def _with_findings(rows: pd.DataFrame, data: Data) -> pd.DataFrame:
    """Stratify by each case's rarest finding. Unless listed, one that a site lacks is unknown."""
    sides = rows["label"].map(split_findings)
    marks = pd.DataFrame(
        {
            name: [np.nan if name in unknown else float(name in has) for has, unknown in sides]
            for name in data.classes or classes_in(rows["label"], data)
        },
        rows.index,
    )
    rarity = (marks == 1) / marks.sum().clip(lower=1)
    rarest = rarity.assign(**{NO_FINDING: 1e-12}).idxmax(axis=1)
    return rows.join(marks.add_prefix(LABEL_OF)).assign(**{STRATUM: rarest})


def _with_quarters(rows: pd.DataFrame, data: Data) -> pd.DataFrame:
    groups = rows["patient"].fillna(rows["image_id"]).nunique()
    parts = np.clip(groups // _GROUPS_IN_A_STRATUM, 1, _QUARTERS)
    places = np.ceil(rows["label"].rank(pct=True) * parts).astype(int)
    return rows.assign(**{STRATUM: places.astype("str")})
