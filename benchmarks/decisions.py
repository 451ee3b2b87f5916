"""The default decision and the outlines of healthy images, as cases of `make acceptance`."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from benchmarks.auto import AUTO, prepared, skin_params, ultrasound_params
from benchmarks.common import report, with_interval
from benchmarks.joining import data_of
from fedlens.experiments.plan import resolve
from fedlens.experiments.simulation import simulate
from fedlens.models.engine import Engine
from fedlens.params.evaluate import DEFAULT_SENSITIVITY
from fedlens.params.loading import overlay
from fedlens.progress import quiet, track

ULTRASOUND_DRAWS, SKIN_DRAWS, TRANSFER_DRAWS, MOST_OFF = 20, 20, 5, 0.05


def rates(source: Any, overrides: Mapping[str, Any], split: str) -> pd.DataFrame:
    """Return each site's sensitivity and specificity, from the stored decisions."""
    params, cohort = prepared(source, overrides)
    params = resolve(params, cohort).params
    with quiet(logging.ERROR):
        rows = simulate(params, cohort, Engine(params, len(cohort.classes))).predictions
    rows = rows[rows["split"] == split]
    is_case = rows["label"] == cohort.positive
    right = is_case == (rows["prediction"] == cohort.positive)
    metric = is_case.map({True: "sensitivity", False: "specificity"})
    return right.groupby([rows["site"], metric]).mean().unstack()


def at_home(source: Any, draws: int) -> Iterator[bool]:
    tables = [
        rates(source, AUTO | {"data.split.seed": draw}, "test")
        for draw in track(range(draws), "Draws")
    ]
    for site, own in pd.concat(tables).groupby("site"):
        met = bool(abs(own["sensitivity"].mean() - DEFAULT_SENSITIVITY) <= MOST_OFF)
        figures = ", ".join(f"{name} {with_interval(own[name].dropna())}" for name in own)
        print(f"{site}: {figures}: {'met' if met else 'MISSED'}", flush=True)
        yield met


def decisions_ultrasound() -> Iterator[bool]:
    return at_home(data_of("ultrasound"), ULTRASOUND_DRAWS)


def decisions_skin() -> Iterator[bool]:
    return at_home(overlay(skin_params(), {"data.split.test": 0.3}), SKIN_DRAWS)


def decisions_elsewhere() -> Iterator[bool]:
    """Train at one hospital for a new site, with the default split, and decide at the other."""
    for source, held_out in (("busi", "uclm"), ("uclm", "busi")):
        settings = AUTO | {"train.auto.goal": "new_site", "data.hold_out": held_out}
        table = pd.concat(
            rates(ultrasound_params(), settings | {"data.split.seed": draw}, "external")
            for draw in range(TRANSFER_DRAWS)
        )
        for name, target in (("sensitivity", 0.75), ("specificity", 0.6)):
            yield report(f"Trained on {source}, {name} at {held_out}", table[name], target)


CASES = (decisions_ultrasound, decisions_skin, decisions_elsewhere)
