"""The closed-form head without a Gram matrix: the mean of ridge heads that the sites solve for.

This is divide-and-conquer ridge regression (Zhang, Duchi and Wainwright 2015). With a few sites it
is about as good as the pooled head, and a site sends a few numbers for each feature.
"""

from typing import TYPE_CHECKING

import numpy as np

from fedlens.errors import DataError
from fedlens.federation.site import SHARED_LEFT_OUT, Site
from fedlens.federation.statistic import WEIGHT, Reply, Size, Statistic
from fedlens.methods.base import Federation, Method
from fedlens.methods.closed_form import PENALTIES, HeadLosses, logit_scale
from fedlens.methods.own_head import NOISY_HEADS, FromOwnHead, TrainingSet, senders_of
from fedlens.models.checkpoint import Arrays, Checkpoint, raw_head
from fedlens.params import Params

if TYPE_CHECKING:
    from fedlens.experiments.run import Run

_LEFT_OUT_CHANGE = "left-out-change"


class PenaltyErrors(FromOwnHead):
    name, size = "try_penalties", Size.FEW
    reveals = "For each candidate penalty, its training groups' error when each is left out"

    penalties: np.ndarray
    sites: int

    def compute(self, site: Site) -> Arrays:
        if not site.holdings.has_a_head:
            return {"errors": np.zeros(len(self.penalties))}
        data = _standardized(site, self.model)
        return {"errors": data.left_out_errors(self.penalties, self.sites)}


class SiteHead(FromOwnHead):
    name, size, high_precision = "site_head", Size.NOISY, True
    reveals = (
        "One ridge head, which shows how its classes' mean features differ. Zeros, if it has one "
        "class only. Beside the sum: whether it sent one"
    )

    penalty: float

    def compute(self, site: Site) -> Reply:
        data, weight = (
            _standardized(site, self.model),
            site.weight if site.holdings.has_a_head else 0,
        )
        head, change = np.zeros_like(data.constant_head), np.zeros_like(data.targets)
        if weight:
            head, left_out = data.ridge(self.penalty)
            change = left_out - data.outputs(head)
        site.memory.keep_named(_LEFT_OUT_CHANGE, {"change": weight * change})
        return Reply({"head": weight * head, WEIGHT: np.array(weight)}, {"sends": int(weight > 0)})


class ScoreLeftOut(Statistic):
    """A site scores its training images with the mean head, less what each group added to it."""

    name, size, summed = "score_left_out", Size.FEW, False
    reveals = "Nothing. It keeps each training group's score from the mean head without that group"

    share: float

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        return params.train.closed_form.leave_groups_out

    def compute(self, site: Site) -> Reply:
        rows = site.split("train")
        logits = TrainingSet.of(site, self.model, rows).outputs(raw_head(self.model))
        change = site.memory.recall_named(_LEFT_OUT_CHANGE)["change"]
        site.keep_left_out(SHARED_LEFT_OUT, rows, logits + self.share * change)
        return Reply()


class MeanHead(Method):
    statistics = (PenaltyErrors, SiteHead, ScoreLeftOut, HeadLosses)

    def fit(self, federation: Federation) -> Checkpoint:
        options, members = self.params.train.closed_form, federation.sites.members
        images, width = sum(member.train_images for member in members), federation.width
        ridge = options.ridge or self._penalty(federation) * width / images
        # The mean is steadier than any one head, so each takes a share of the pooled penalty.
        total = federation.sum(SiteHead(penalty=ridge * images / width / len(members)))
        if not senders_of(federation):
            raise DataError(
                "No site has enough groups of two classes for a head of its own, so there is none "
                "to average. Set train.strategy to fedavg."
            )
        head = total["head"] / total[WEIGHT]
        scale = options.scale or logit_scale(federation, head)
        self.state = {"ridge": np.array(ridge), "scale": np.array(scale)}
        fitted = federation.with_head(head * scale)
        if options.leave_groups_out:
            model, share = fitted.arrays | federation.sent_along, float(scale / total[WEIGHT])
            federation.answered.ask(ScoreLeftOut(model=model, share=share))
        return fitted

    def describe(self, run: "Run", sites: int) -> str:
        return (
            "The head was the mean of ridge regressions that each site solved on its own "
            f"standardised features (Zhang et al., 2015). {NOISY_HEADS}"
        )

    def _penalty(self, federation: Federation) -> float:
        """Choose it by each training group's error under its site's head without that group."""
        penalties = np.array(self.params.train.closed_form.penalties or PENALTIES)
        if len(penalties) == 1:
            return float(penalties[0])
        request = PenaltyErrors(penalties=penalties, sites=len(federation.sites.members))
        return float(penalties[federation.sum(request)["errors"].argmin()])


def _standardized(site: Site, model: Arrays) -> TrainingSet:
    return TrainingSet.at(site, site.training_data(model), site.split("train"))
