"""`model.pooling: best`: whether a case has the mean of its images' features, or their maximum."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedlens.federation.site import Site
from fedlens.federation.statistic import Size
from fedlens.methods.base import Federation, Step
from fedlens.methods.closed_form import PENALTIES
from fedlens.methods.own_head import FromOwnHead, TrainingSet
from fedlens.models.checkpoint import POOLS_BY_MAX, Arrays, Checkpoint
from fedlens.progress import log

if TYPE_CHECKING:
    from fedlens.experiments.run import Run

POOLINGS = ("mean", "maximum")


class PoolingErrors(FromOwnHead):
    name, size = "try_poolings", Size.FEW
    reveals = (
        "For each pooling and a few penalties, its training groups' error when each is left out"
    )

    def compute(self, site: Site) -> Arrays:
        errors = np.zeros((len(POOLINGS), len(PENALTIES)))
        for by_max in range(len(POOLINGS) * site.holdings.has_a_head):
            data = TrainingSet.of(site, self.model | _setting(by_max), site.split("train"))
            errors[by_max] = replace(data, secret=None).left_out_errors(np.array(PENALTIES), 1)
        return {"errors": errors}


class BestPooling(Step):
    statistics = (PoolingErrors,)

    def fit(self, federation: Federation) -> Checkpoint:
        by_max = int(federation.sum(PoolingErrors())["errors"].min(axis=1).argmin())
        whose = f" at {federation.owner}" if federation.owner else ""
        log.info(f"The {POOLINGS[by_max]} pools each case's images best{whose}.")
        return federation.with_constants(_setting(by_max))

    def describe(self, run: "Run", sites: int) -> str:
        chosen = POOLINGS[int(run.state_dict()[POOLS_BY_MAX])]
        return (
            "The pooling was chosen by the error of a ridge regression on each training group, "
            f"when that was left out. The stored model takes the {chosen}."
        )


def _setting(by_max: int) -> Arrays:
    return {POOLS_BY_MAX: np.array(by_max, np.float32)}
