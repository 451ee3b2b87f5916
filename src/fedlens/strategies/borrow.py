"""Each site solves for its own head, and borrows from the sum of the others'. It takes one round.

This is the coordinator's side. `own_head.py` has a site's calculation.
"""

import json
from dataclasses import replace

import numpy as np

from fedlens.errors import DataError, listed
from fedlens.models.checkpoint import HEAD_WEIGHT, Arrays, Checkpoint, prefixed
from fedlens.params.strategies import BorrowOptions
from fedlens.strategies.base import Round, Strategy
from fedlens.strategies.closed_form import SCALES, UNTUNED_SCALE, best_on_validation, with_head
from fedlens.strategies.own_head import SENT_PENALTIES
from fedlens.strategies.protocol import EXTRA, Report, Sites, Task, Total

HEADS, SENDERS = "heads", "senders"
SHARED_SCALE = "shared_scale"
FEWEST_TO_AGREE = 3
# Below this agreement, the others' heads surely rank a site's images backwards.
_CONTRADICTS = 0.05
_MOST_SUSPECTS = 3


class Borrow(Strategy):
    Options = BorrowOptions
    personalizes = True

    def run_round(
        self, sites: Sites, start: Checkpoint, this: Round
    ) -> tuple[Checkpoint, dict[str, Report]]:
        classes, width = start.parameters[HEAD_WEIGHT].shape
        count = len(subsets_to_send(this.features)) * len(SENT_PENALTIES)
        shape = (count, width + 1, classes)
        asking = replace(this.task("own_heads", start.arrays, {HEADS: shape}), fine=True)
        total, each = self._gather(sites, asking)
        senders = [name for name, report in total.reports.items() if report.get("sends")]
        self._note_silent([name for name in total.reports if name not in senders], senders)
        sites, reports = sites.where(lambda m: m.name in total.reports), total.reports
        if self._weighs_agreement(len(senders), this.secure):
            total = self._weighed(sites.where(lambda member: member.name in senders), asking, total)
            senders = list(total.reports)
            reports = {name: own | total.reports.get(name, {}) for name, own in reports.items()}

        mean = total.arrays[HEADS] / max(len(senders), 1)
        head, scale = shared_head(mean), UNTUNED_SCALE
        if this.validators is not None and len(sites.members) > 1:
            scale = SCALES[best_on_validation(this, start, head[None], SCALES)[1]]

        by_site = (
            {"by_site": np.stack([each[name] for name in senders])} if each and senders else {}
        )
        arrays = total.arrays | by_site | ({SHARED_SCALE: np.array(scale)} if senders else {})
        task = _with(this.task("borrow", start.arrays, {}), arrays, senders)
        reports = {name: reports[name] | reply.report for name, reply in sites.ask(task).items()}
        self.state = {HEADS: mean}
        return with_head(start, head * scale), reports

    def _weighed(self, sites: Sites, asking: Task, total: Total) -> Total:
        """Sum the heads again, each times its site's agreement with the others.

        One site with wrong labels spoils the sum that the others judge by, so that they seem to
        disagree too. Each suspect is then left out of that sum, until the rest agree.
        """
        names = [member.name for member in sites.members]

        def judged_by(heads: Total, senders: list[str]) -> tuple[Total, list[str]]:
            found = sites.sum(replace(_with(asking, heads.arrays, senders), name="agreeing_heads"))
            agreement = {name: float(own["agreement"]) for name, own in found.reports.items()}
            ranked = sorted(agreement, key=agreement.__getitem__)
            return found, [name for name in ranked if agreement[name] < _CONTRADICTS]

        weighed, suspects = judged_by(total, names)
        for suspect in suspects[:_MOST_SUSPECTS]:
            rest = [name for name in names if name != suspect]
            without = sites.where(lambda member: member.name in rest).sum(asking)  # noqa: B023
            weighed, odd = judged_by(without, rest)
            if odd == [suspect]:
                suspects = odd
                break
        else:
            if suspects:
                weighed = judged_by(total, names)[0]
        if suspects:
            self.notes.append(
                f"The other sites' heads rank the images of {listed(suspects)} backwards, so its "
                "heads count for next to nothing. Check whether its labels are swapped."
            )
        return weighed

    def _gather(self, sites: Sites, task: Task) -> tuple[Total, Arrays]:
        """The sum and, with `by_site`, its parts."""
        if not self.options.by_site:
            return sites.sum(task), {}
        replies = sites.ask(task)
        each = {name: reply.arrays[HEADS] for name, reply in replies.items()}
        reports = {name: reply.report for name, reply in replies.items()}
        return Total({HEADS: np.sum(list(each.values()), axis=0)}, reports), each

    def _note_silent(self, silent: list[str], senders: list[str]) -> None:
        if len(silent) > 1 and not senders:
            raise DataError(
                "No site has enough groups of two classes for a head of its own, so there is "
                "nothing to borrow. Set train.strategy to fedavg, or to closed_form."
            )
        if silent and senders:
            self.notes.append(
                f"{listed(silent)} sent no head, for want of a second class with enough groups."
            )

    def _weighs_agreement(self, senders: int, secure: bool) -> bool:
        """Two sites that disagree cannot tell which is wrong, and each can borrow nothing."""
        wanted = self.options.agreement
        if senders < FEWEST_TO_AGREE or wanted is False:
            return False
        if secure:
            self.notes.append(
                "The two sums of heads differ by the head of any site that contradicts the others, "
                "so the coordinator can work that head out."
                if wanted
                else "Under secure aggregation, no site's head is weighed down for contradicting "
                "the others. train.borrow.agreement=true does that, and can expose that head."
            )
        return bool(wanted or not secure)


def subsets_to_send(features: Arrays) -> list[np.ndarray]:
    """All features; and the lesion's alone, which show less of the sender's scanner."""
    everything = np.ones_like(next(iter(features.values())))
    return [everything, *([features["lesion"]] if {"lesion"} < features.keys() else [])]


def shared_head(heads: np.ndarray) -> np.ndarray:
    """For a site that cannot judge for itself, the last: the one that carries furthest."""
    return heads[-1]


def _with(task: Task, arrays: Arrays, senders: list[str]) -> Task:
    config = task.config | {SENDERS: json.dumps(senders)}
    return replace(task, arrays=task.arrays | prefixed(EXTRA, arrays), config=config)
