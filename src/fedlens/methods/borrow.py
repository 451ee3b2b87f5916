"""Personalised ridge regression with a transfer prior, which users know as `borrow`.

Each site solves for a head of its own, which never leaves it, and borrows from the sum of the
others' heads. `own_model.py` has that part, and `own_head.py` the calculation.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from fedlens.errors import DataError, listed
from fedlens.federation.site import SHARED_LEFT_OUT, Site
from fedlens.federation.sites import Sites, Total, add_up
from fedlens.federation.statistic import REMEMBERS, Reply, Size, Statistic
from fedlens.methods.base import Federation, Method
from fedlens.methods.closed_form import untuned_scale
from fedlens.methods.lesion.ridge import outline_cut
from fedlens.methods.lesion.steps import all_have_masks, postponed_peaks
from fedlens.methods.own_head import (
    NOISY_HEADS,
    SENT_PENALTIES,
    FromOwnHead,
    TrainingSet,
    senders_of,
)
from fedlens.methods.own_model import Borrowed, shared_head, solve_own_head, solved_lesion_head
from fedlens.models.checkpoint import (
    OUTLINE_CUT,
    Arrays,
    Checkpoint,
    head_inputs,
    lesion_heads_in,
)
from fedlens.params import Params

if TYPE_CHECKING:
    from fedlens.experiments.run import Run

HEADS, SUPPORT = "heads", "support"
FEWEST_TO_AGREE = 3
# Below this agreement, the others' heads surely rank a site's images backwards.
_CONTRADICTS = 0.05
_MOST_SUSPECTS = 3
_SENT, _LOG_SCALE = "heads", "log_scale"
_FIGURES = r"/train/(borrowed|agreement|borrowed_from/.+)$"


class Lent(NamedTuple):
    """The heads of some sites, added up with each class's part times that site's support for it."""

    heads: np.ndarray
    support: np.ndarray

    @classmethod
    def of(cls, sent: Arrays) -> "Lent":
        return cls(sent[HEADS], sent[SUPPORT])

    @property
    def mean(self) -> np.ndarray:
        return self.heads / np.where(self.support, self.support, 1)

    def without(self, sent: Arrays) -> "Lent":
        """Take out what one site has added."""
        return Lent(self.heads - sent["agreement"] * sent[HEADS], self.support - sent[SUPPORT])


class LentHeads(FromOwnHead):
    name, size, high_precision = "own_heads", Size.NOISY, True
    reveals = (
        "Up to four ridge heads, each of which shows how its classes' mean features differ. Zeros, "
        "if it has one class only. With over two classes or with findings, a weight in tenths for "
        "each, which tells roughly how many groups have it. The scale of its scores. Beside the "
        "sum: whether it sent any"
    )

    def compute(self, site: Site) -> Reply:
        data = _lending_set(site, self.model)
        sends = site.holdings.has_a_head and site.params.train.federates
        subsets = subsets_to_send(site.engine.network.feature_kinds)
        shape = (len(subsets) * len(SENT_PENALTIES), len(data.mean) + 1, len(site.classes))
        heads = data.heads_to_send(subsets) if sends else np.zeros(shape)
        sent = {HEADS: heads * data.support, SUPPORT: sends * data.support}
        site.memory.keep_named(_SENT, sent | {"agreement": np.array(1.0)})
        scale = data.logit_scale_of(subsets[-1], SENT_PENALTIES[-1]) if sends else 1
        return Reply(sent | {_LOG_SCALE: np.log(float(scale))}, {"sends": int(sends)})


class AgreeingHeads(FromOwnHead):
    name, size, high_precision = "agreeing_heads", Size.NOISY, True
    reveals = (
        "Those heads times a weight, which is low if the others' heads rank its images backwards. "
        "Beside the sum: that weight. The two sums differ by the heads of such sites"
    )

    total: np.ndarray
    support: np.ndarray
    senders: list[str]

    @classmethod
    def is_needed(cls, params: Params) -> bool:
        wanted = params.train.borrow.agreement
        return not params.sums_securely if wanted is None else wanted

    def compute(self, site: Site) -> Reply:
        sent, lent = site.memory.recall_named(_SENT), Lent(self.total, self.support)
        if site.name in self.senders:
            lent = lent.without(sent | {"agreement": np.array(1.0)})
        agreement = _lending_set(site, self.model).agreement(lent.mean)
        site.memory.keep_named(_SENT, sent | {"agreement": np.array(agreement)})
        weighed = {HEADS: agreement * sent[HEADS], SUPPORT: sent[SUPPORT]}
        return Reply(weighed, {"agreement": agreement})


class SolveOwnHead(Statistic):
    name, size, summed = "borrow", Size.FEW, False
    reveals = (
        "The share of its own head that is borrowed. It is sent the total of the heads, so it "
        "learns the others' sum: with two sites, the other's own"
    )

    round: int
    total: np.ndarray
    support: np.ndarray
    senders: list[str]
    shared_scale: float
    by_site: np.ndarray | None = None
    """Each sender's own heads."""

    def compute(self, site: Site) -> Reply:
        report = solve_own_head(site, self.model, Borrowed(self._sources(site)), self.round)
        if self.senders and len(site.train):
            site.keep_left_out(SHARED_LEFT_OUT, site.split("train"), self._shared_left_out(site))
        return Reply(report=report | {REMEMBERS: 1})

    def _sources(self, site: Site) -> Arrays:
        if not (others := [name for name in self.senders if name != site.name]):
            return {}
        lent = Lent(self.total, self.support)
        if site.name in self.senders:
            lent = lent.without(site.memory.recall_named(_SENT))
        each = dict(zip(self.senders, () if self.by_site is None else self.by_site, strict=False))
        return {"": lent.mean} | {name: each[name] for name in others if name in each}

    def _shared_left_out(self, site: Site) -> np.ndarray:
        """Score the training images with the shared head, less what each group added to it."""
        features = site.raw_data(self.model, site.split("train")).features
        outputs = head_inputs(features, self.model) @ shared_head(self.total)
        if site.name in self.senders:
            sent = site.memory.recall_named(_SENT)
            data = _lending_set(site, self.model)
            used = subsets_to_send(site.engine.network.feature_kinds)[-1]
            left_out = data.left_out_outputs(used, SENT_PENALTIES[-1])
            own = left_out * sent[SUPPORT] - data.outputs(shared_head(sent[HEADS]))
            outputs += sent["agreement"] * own
        return outputs * self.shared_scale / self.support


class Borrow(Method):
    statistics: Sequence[type[Statistic]] = (LentHeads, AgreeingHeads, SolveOwnHead)

    @property
    def personalizes(self) -> bool:
        return True

    def announce(self, federation: Federation) -> None:
        # A site with masks lends heads that need no shared lesion head.
        waits = self.params.model.pooling == "best" or self.params.train.class_weights == "balanced"
        if all_have_masks(federation) and not (waits or self.params.train.borrow.by_site):
            federation.sites.expect(_lending(federation))

    def fit(self, federation: Federation) -> Checkpoint:
        total, each, log_scale = self._gather(federation)
        if not (senders := senders_of(federation)) and len(federation.reports) > 1:
            raise DataError(
                "No site has enough groups of two classes for a head of its own, so there is "
                "nothing to borrow. Set train.strategy to fedavg, or to closed_form."
            )
        reports, scale = federation.reports, float(np.exp(log_scale / max(len(senders), 1)))
        if self._weighs_agreement(federation, len(senders)):
            weighed = _weighed(federation, senders, total)
            total, senders = Lent.of(weighed.arrays), list(weighed.reports)
            federation.reports = {
                name: one | weighed.reports.get(name, {}) for name, one in reports.items()
            }

        head = shared_head(mean := total.mean)
        if len(reports) == 1 or federation.target.logit_scale:
            scale = untuned_scale(federation.target)
        request = SolveOwnHead(
            model=federation.arrays,
            round=federation.round,
            total=total.heads,
            support=total.support,
            senders=senders,
            shared_scale=scale,
            by_site=np.stack([each[name] for name in senders]) if each and senders else None,
        )
        self.state = {HEADS: mean}
        model, peaks = federation.with_head(head * scale), postponed_peaks(self.params, federation)
        if peaks:
            federation.sites.expect(peaks)
        self._ask_for_own_heads(federation, request, model)
        cut = outline_cut(federation.sites.sum(peaks).arrays["peaks"]) if peaks else {}
        return replace(model, constants=model.constants | cut)

    def validation(self, federation: Federation, model: Checkpoint) -> Statistic | None:
        return super().validation(federation, model.without({OUTLINE_CUT}))

    def _ask_for_own_heads(
        self, federation: Federation, request: Statistic, shared: Checkpoint
    ) -> None:
        """Ask for them in one exchange with all that follows from the shared model."""
        sites, reports = federation.answered, federation.reports
        sites.expect(request)
        if validation := self.validation(federation, shared):
            federation.validators.expect(validation)
        federation.on_last_request(shared)
        replies = sites.ask(request).items()
        federation.reports = {name: reports[name] | reply.report for name, reply in replies}

    def figures(self, history: pd.DataFrame) -> dict[str, float]:
        return borrowing_figures(history)

    def for_later_sites(self) -> Arrays:
        return self.state if self.params.train.federates else {}

    def describe(self, run: "Run", sites: int) -> str:
        train, options = self.params.train, self.params.train.borrow
        sentences = [
            "Each site fitted its own head by ridge regression, and blended the fits at the "
            f"penalties {_numbers(options.penalties)} by their errors on each training group when "
            "that was left out."
        ]
        if train.federates and any(options.amounts):
            whose = "heads from an earlier run" if run.adapted_from else "the others' mean heads"
            sentences.append(
                f"The fits began from {whose}, at the multiples {_numbers(options.amounts)}, "
                "which were blended in the same way."
            )
            if not run.adapted_from:
                sentences.append(NOISY_HEADS)
            if len(run.bundle.classes) > (2 if run.bundle.target.is_exclusive else 1):
                sentences.append(
                    f"Each {run.bundle.target.noun} had a blend of its own, and a site counted "
                    "more for it in the mean the more patients it had with it."
                )
            if any(key.endswith("/agreement") for key in run.metrics):
                sentences.append(
                    "In those means, a site counted less if the others' heads contradicted its "
                    "labels."
                )
            if options.by_site:
                sentences.append("Each other site's heads were also offered by themselves.")
        if train.class_weights != "none":
            sentences.append(f"Class weights were {train.class_weights}.")
        return " ".join(sentences)

    def _gather(self, federation: Federation) -> tuple[Lent, Arrays, float]:
        """Return the sum of the sites' heads, with `by_site` its parts, and the scales' sum."""
        request, each = _lending(federation), Arrays()
        if self.params.train.borrow.by_site:
            replies = federation.sites.ask(request)
            each = {name: Lent.of(reply.arrays).mean for name, reply in replies.items()}
            total = add_up(request.name, replies.items(), np.float64)
        else:
            total = federation.sites.sum(request)
        federation.reports = total.reports
        return Lent.of(total.arrays), each, float(total.arrays[_LOG_SCALE])

    def _weighs_agreement(self, federation: Federation, senders: int) -> bool:
        """Decide on a second sum. Two sites that disagree cannot tell which of them is wrong."""
        wanted = self.params.train.borrow.agreement
        if senders < FEWEST_TO_AGREE or wanted is False:
            return False
        if self.params.sums_securely:
            federation.notes.append(
                "The two sums of heads differ by the head of any site that contradicts the others, "
                "so the coordinator can work that head out."
                if wanted
                else "Under secure aggregation, no site's head is weighed down for contradicting "
                "the others. train.borrow.agreement=true does that, and can expose that head."
            )
        return AgreeingHeads.is_needed(self.params)


def _lending(federation: Federation) -> LentHeads:
    unneeded = lesion_heads_in(federation.arrays) if all_have_masks(federation) else {}
    return LentHeads(model={k: a for k, a in federation.arrays.items() if k not in unneeded})


def _weighed(federation: Federation, names: list[str], total: Lent) -> Total:
    """Sum the heads again, each times its site's agreement with the others.

    One site with wrong labels spoils the sum that the others judge by, so that they seem to
    disagree too. Each suspect is then left out of that sum, until the rest agree.
    """

    def among(senders: list[str]) -> Sites:
        return federation.sites.where(lambda member: member.name in senders)

    def judged_by(lent: Lent, senders: list[str]) -> tuple[Total, list[str]]:
        request = AgreeingHeads(
            model=federation.arrays, total=lent.heads, support=lent.support, senders=senders
        )
        summed = among(names).sum(request)
        agreement = {name: float(report["agreement"]) for name, report in summed.reports.items()}
        ranked = sorted(agreement, key=agreement.__getitem__)
        return summed, [name for name in ranked if agreement[name] < _CONTRADICTS]

    weighed, suspects = judged_by(total, names)
    for suspect in suspects[:_MOST_SUSPECTS]:
        rest = [name for name in names if name != suspect]
        without = Lent.of(among(rest).sum(_lending(federation)).arrays)
        weighed, odd = judged_by(without, rest)
        if odd == [suspect]:
            suspects = odd
            break
    else:
        if suspects:
            weighed = judged_by(total, names)[0]
    if suspects:
        federation.notes.append(
            f"The other sites' heads rank the images of {listed(suspects)} backwards, so its "
            "heads count for next to nothing. Check whether its labels are swapped."
        )
    return weighed


def borrowing_figures(history: pd.DataFrame) -> dict[str, float]:
    """Return each site's report of what it borrowed, as metrics."""
    reported = history.filter(regex=_FIGURES).iloc[-1]
    return reported.rename(lambda key: "/".join(key.rsplit("/train/", 1))).to_dict()


def _lending_set(site: Site, model: Arrays) -> TrainingSet:
    return TrainingSet.of(site, model | solved_lesion_head(site), site.split("train"))


def _numbers(values: Iterable[float]) -> str:
    return listed([f"{value:g}" for value in values], 20)


def subsets_to_send(features: Arrays) -> list[np.ndarray]:
    """Return all features, and the lesion's alone, which show less of the sender's scanner."""
    everything = np.ones_like(next(iter(features.values())))
    return [everything, *([features["lesion"]] if {"lesion"} < features.keys() else [])]
