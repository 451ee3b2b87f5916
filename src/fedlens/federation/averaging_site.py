"""A site that sends a ridge head of its own in place of a Gram matrix."""

from dataclasses import replace

import numpy as np

from fedlens.federation.client import SHARED_LEFT_OUT, Site
from fedlens.models.checkpoint import Arrays, under
from fedlens.models.raw_heads import raw_head
from fedlens.strategies.closed_form import head_inputs
from fedlens.strategies.own_head import TrainingSet
from fedlens.strategies.protocol import EXTRA, WEIGHT, Handlers, Reply, Report

_LEFT_OUT_CHANGE = "left-out-change"


class AveragingSite(Site):
    def handlers(self, more: Handlers | None = None) -> Handlers:
        own = {
            "try_penalties": self.try_penalties,
            "site_head": self.site_head,
            "score_left_out": self.score_left_out,
        }
        return {**super().handlers(more), **own}

    def try_penalties(self, arrays: Arrays, config: Report) -> Reply:
        penalties = (received := under(EXTRA, arrays))["penalties"]
        if not self._has_a_head:
            return Reply({"errors": np.zeros(len(penalties))})
        errors = self._standardized(arrays).left_out_errors(penalties, int(received["sites"]))
        return self._finite({"errors": errors})

    def site_head(self, arrays: Arrays, config: Report) -> Reply:
        data, weight = self._standardized(arrays), self._weight() * self._has_a_head
        head, change = np.zeros_like(data.constant_head), np.zeros_like(data.targets)
        if weight:
            head, left_out = data.ridge(float(under(EXTRA, arrays)["penalty"]))
            change = left_out - data.outputs(head)
        self._memory.keep_named(_LEFT_OUT_CHANGE, {"change": weight * change})
        sent = {"head": weight * head, WEIGHT: np.array(weight)}
        return self._finite(sent, {"sends": int(self._has_a_head)})

    def score_left_out(self, arrays: Arrays, config: Report) -> Reply:
        """Score the training images with the mean head, less what each group added to it."""
        head, rows = raw_head(arrays), self._split("train")
        logits = self._training_set(arrays, rows, {}).outputs(head)
        change = self._memory.recall_named(_LEFT_OUT_CHANGE)["change"]
        self._keep_left_out(SHARED_LEFT_OUT, rows, logits + under(EXTRA, arrays)["share"] * change)
        return Reply()

    def parts(self, task: str, config: Report) -> list[bool]:
        adds = self._has_a_head or task not in ("try_penalties", "site_head")
        return [part and adds for part in super().parts(task, config)]

    def _standardized(self, arrays: Arrays) -> TrainingSet:
        data = self._training_set(arrays, self._split("train"), {})
        return replace(data, features=head_inputs(data.features, arrays)[:, :-1])
