"""From axes to cells, each with valid params. Nothing here reads data or imports PyTorch."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedlens.errors import FedlensError, ParamsError, suggest
from fedlens.experiments.redaction import HIDDEN, shareable_value
from fedlens.params import Params, load_params
from fedlens.params.base import LOCAL_DIR
from fedlens.params.loading import for_a_study, without_studies
from fedlens.params.studies import EACH_SITE, VARIANT

Label = str | int | float | bool
MOST_CELLS = 10_000
_SELF_EXPLAINING = (VARIANT, "strategy", "backbone")  # MLflow's list has room for few letters.


@dataclass(frozen=True, eq=False, repr=False)
class Cell:
    labels: dict[str, Label]
    """Each axis's value, fit to be shared: never a path."""
    params: Params

    @property
    def name(self) -> str:
        return ", ".join(describe(self.labels))

    def __repr__(self) -> str:
        return f"Cell({self.name!r})"

    def runs(self, seeds: Sequence[int] | None) -> list[Params]:
        split = self.params.data.split
        every_fold = split.folds and "data.split.fold" not in self.labels
        folds = (
            [{"data.split.fold": fold} for fold in range(split.folds or 0)] if every_fold else [{}]
        )
        return [
            load_params(self.params, {"seed": seed, **fold})
            for seed in seeds or [self.params.seed]
            for fold in folds
        ]


def short_names(axes: Sequence[str]) -> list[str]:
    """Return the last part of each key, where that tells them apart."""
    ends = [axis.rpartition(".")[2] for axis in axes]
    return [end if ends.count(end) == 1 else axis for axis, end in zip(axes, ends, strict=True)]


def as_text(label: object) -> str:
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)


def describe(labels: Mapping[str, Label]) -> list[str]:
    pairs = zip(short_names(list(labels)), labels.values(), strict=True)
    return [
        as_text(value) if name in _SELF_EXPLAINING else f"{name}={as_text(value)}"
        for name, value in pairs
    ]


def expand(params: Params, sites: Sequence[str] = ()) -> list[Cell]:
    """Return every combination, or one error that names each wrong one. `sites` fills in `each`."""
    axes, base = _axes(params, sites), without_studies(params)
    if not axes:
        raise ParamsError(
            "There is nothing to compare. Set ablation.axes, as in {train.local_epochs: [2, 5]}."
        )
    if (count := math.prod(map(len, axes.values()))) > MOST_CELLS:
        raise ParamsError(f"The axes make {count:,} cells. Keep a study to {MOST_CELLS:,}.")
    cells, problems = [], {}
    for chosen in product(*(enumerate(values) for values in axes.values())):
        given = {key: value for key, (_, value) in zip(axes, chosen, strict=True)}
        variant = params.ablation.variants[given[VARIANT]] if params.ablation.variants else {}
        try:
            cell_params = for_a_study(
                base, variant, {k: v for k, v in given.items() if k != VARIANT}
            )
        except ParamsError as error:
            problems[", ".join(describe(given))] = error
            continue
        labels = {k: _label(cell_params, k, v, i) for k, (i, v) in zip(axes, chosen, strict=True)}
        cells.append(Cell(labels, cell_params))
    refuse_cells(problems)
    _refuse_twins(cells)
    references(params, cells)
    return cells


def refuse_cells(problems: Mapping[str, FedlensError]) -> None:
    """Name each different problem once, with the first cell that has it."""
    first: dict[str, str] = {}
    for name, error in problems.items():
        first.setdefault(str(error), name)
    if first:
        listing = "".join(f"\n  {name}: {message}" for message, name in first.items())
        raise ParamsError(f"{len(problems)} cell(s) cannot run, so none was started:{listing}")


def references(params: Params, cells: Sequence[Cell]) -> dict[Cell, Cell]:
    """Return what each cell is compared with. A reference is its own."""
    fixed = cells[0].labels
    if params.ablation.reference:
        fixed = {key: _match(key, value, cells) for key, value in params.ablation.reference.items()}
    by_labels = {json.dumps(cell.labels): cell for cell in cells}
    return {cell: by_labels[json.dumps(cell.labels | fixed)] for cell in cells}


def _axes(params: Params, sites: Sequence[str]) -> dict[str, list[Any]]:
    ablation = params.ablation
    if VARIANT in ablation.axes:
        raise ParamsError("The axis 'variant' comes from ablation.variants. Name them there.")
    axes: dict[str, Any] = {VARIANT: list(ablation.variants)} if ablation.variants else {}
    for key, values in ablation.axes.items():
        axes[key] = [None, *sites] if values == EACH_SITE else values
    return axes


def _label(params: Params, key: str, given: Any, index: int) -> Label:
    if key == VARIANT:
        return given
    value = shareable_value(params, key)
    text = json.dumps(value, ensure_ascii=False)
    if HIDDEN in text:
        return f"#{index + 1}"
    if isinstance(value, Label):
        return value
    shown = json.dumps(value if LOCAL_DIR in text else given, ensure_ascii=False)
    return "none" if value is None else shown.replace('"', "")


def _refuse_twins(cells: Sequence[Cell]) -> None:
    seen: dict[str, Cell] = {}
    for cell in cells:
        for identity in (cell.params.model_dump_json(), cell.name):
            if (twin := seen.setdefault(identity, cell)) is not cell:
                raise ParamsError(
                    f"The cells '{twin.name}' and '{cell.name}' are the same. Give each value of "
                    "an axis, and each variant, once, and each folder a name of its own."
                )


def _match(key: str, value: Any, cells: Sequence[Cell]) -> Label:
    if key not in cells[0].labels:
        raise ParamsError(f"ablation.reference: {key} is no axis. {suggest(key, cells[0].labels)}")
    labels = list(dict.fromkeys(cell.labels[key] for cell in cells))
    wanted = value
    if key != VARIANT and value not in labels:
        wanted = _label(load_params(cells[0].params, {key: value}), key, value, -1)
    if wanted not in labels:
        raise ParamsError(
            f"ablation.reference: {value!r} is not on the axis {key}. "
            + suggest(str(value), map(str, labels))
        )
    return labels[labels.index(wanted)]
