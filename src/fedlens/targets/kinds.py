"""From `data.target` to its `Target`."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fedlens.errors import ParamsError, suggest
from fedlens.params.target import Encoding, Kind, TargetSettings
from fedlens.targets.classes import Classes
from fedlens.targets.findings import Findings
from fedlens.targets.grades import Grades
from fedlens.targets.masks import Masks
from fedlens.targets.number import Number
from fedlens.targets.target import Target

KINDS: dict[Kind, type[Target]] = {
    one.kind: one for one in (Classes, Grades, Findings, Number, Masks)
}
LABEL = "label"
"""The key of a number's own entry in `data.encoding`."""


def target_of(
    settings: TargetSettings,
    classes: Sequence[str],
    positive: str | None,
    encoding: Mapping[str, Encoding],
) -> Target:
    if settings.kind == "number" and (spread := encoding.get(LABEL)):
        return Number(tuple(classes), None, spread.mean or 0, spread.deviation or 1)
    if settings.kind != "ordinal":
        return KINDS[settings.kind](tuple(classes), positive)
    for name, lowest in settings.cuts.items():
        if name in classes:
            raise ParamsError(f"The cut '{name}' has the name of a grade. Give it another.")
        if lowest not in classes[1:]:
            raise ParamsError(
                f"data.target.cuts.{name} must be a grade above the lowest, and is '{lowest}'. "
                f"{suggest(lowest, classes[1:])}"
            )
    return Grades(tuple(classes), None, tuple(settings.cuts.items()))


def reportable(rows: pd.DataFrame, kind: Kind, least: int, training_too: bool) -> pd.DataFrame:
    """Withhold the labels that too few groups of a split share: held-out ones, or all."""
    is_spared = (rows["split"] == "train") & (not training_too)
    numbered = rows.reset_index(drop=True)
    checked = KINDS[kind].reportable(numbered[~is_spared.to_numpy()], least)
    kept = pd.concat([numbered[is_spared.to_numpy()], checked]).sort_index()
    return kept.set_axis(rows.index[kept.index])
