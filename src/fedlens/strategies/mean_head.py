"""The closed-form head without a Gram matrix: the mean of ridge heads that the sites solve for.

This is divide-and-conquer ridge regression (Zhang, Duchi and Wainwright 2015). With a few sites it
is about as good as the pooled head, and a site sends a few numbers for each feature.
"""

from dataclasses import replace

import numpy as np

from fedlens.errors import DataError, listed
from fedlens.models.checkpoint import HEAD_WEIGHT, Checkpoint, prefixed
from fedlens.strategies.base import Round
from fedlens.strategies.closed_form import (
    PENALTIES,
    SCALES,
    UNTUNED_SCALE,
    ClosedForm,
    best_on_validation,
    with_head,
)
from fedlens.strategies.protocol import EXTRA, WEIGHT, Report, Sites


class MeanHead(ClosedForm):
    def run_round(
        self, sites: Sites, start: Checkpoint, this: Round
    ) -> tuple[Checkpoint, dict[str, Report]]:
        classes, width = start.parameters[HEAD_WEIGHT].shape
        images = sum(member.train_images for member in sites.members)
        ridge = self.options.ridge or self._penalty(sites, start, this) * width / images
        # The mean is steadier than any one head, so each takes a share of the pooled penalty.
        penalty = np.array(ridge * images / width / len(sites.members))
        sent = start.arrays | prefixed(EXTRA, {"penalty": penalty})
        task = this.task("site_head", sent, {"head": (width + 1, classes), WEIGHT: ()})
        total = sites.sum(replace(task, fine=True))
        self._note_silent(total.reports)
        head, scale = total.arrays["head"] / total.arrays[WEIGHT], self.options.scale
        if not scale and this.validators is not None:
            scale = SCALES[best_on_validation(this, start, head[None], SCALES)[1]]
        self.state = {"ridge": np.array(ridge), "scale": np.array(scale or UNTUNED_SCALE)}
        fitted = with_head(start, head * self.state["scale"])
        if self.options.leave_groups_out:
            share = prefixed(EXTRA, {"share": np.array(self.state["scale"] / total.arrays[WEIGHT])})
            answered = sites.where(lambda member: member.name in total.reports)
            answered.ask(this.task("score_left_out", fitted.arrays | share, {}))
        return fitted, total.reports

    def _penalty(self, sites: Sites, start: Checkpoint, this: Round) -> float:
        """Choose it by each training group's error under its site's head without that group."""
        penalties = np.array(self.options.penalties or PENALTIES)
        if len(penalties) == 1:
            return float(penalties[0])
        extra = {"penalties": penalties, "sites": np.array(len(sites.members))}
        sent = start.arrays | prefixed(EXTRA, extra)
        errors = sites.sum(this.task("try_penalties", sent, {"errors": penalties.shape})).arrays
        return float(penalties[errors["errors"].argmin()])

    def _note_silent(self, reports: dict[str, Report]) -> None:
        silent = [name for name, report in reports.items() if not report["sends"]]
        if len(silent) == len(reports):
            raise DataError(
                "No site has enough groups of two classes for a head of its own, so there is none "
                "to average. Set train.strategy to fedavg."
            )
        if silent:
            self.notes.append(
                f"{listed(silent)} sent no head, for want of a second class with enough groups."
            )
