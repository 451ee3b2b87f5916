"""The coordinator's side of a secure sum. It adds masked replies, and learns the total alone."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count

from fedlens.errors import FederationError, listed
from fedlens.federation.channel import Channel, Sending, require_no_failure
from fedlens.federation.secure import ring
from fedlens.federation.sites import Member, Total, add_up
from fedlens.federation.statistic import STATISTICS, Reads, Reply, Report, Statistic
from fedlens.params.privacy import Privacy, SecureAggregation
from fedlens.privacy.noise import WORD

_TWO = (
    "With two sites in a sum, each can infer the other's update from the new model, and the "
    "other's part of any total that it is sent or shown."
)
_LONE = "Only one site adds to some class or mask in '{}', so that part of the sum is its own."


def sites_needed(threshold: float, sites: int) -> int:
    return max(math.ceil(round(threshold * sites, 9)), sites // 2 + 1)


@dataclass(frozen=True, kw_only=True)
class SecureChannel(Channel):
    privacy: Privacy
    sums: Iterator[int] = field(default_factory=count)
    """It numbers the sums, so that no two have the same masks."""

    @property
    def settings(self) -> SecureAggregation:
        return self.privacy.secure_aggregation or SecureAggregation()

    def sum(self, request: Statistic) -> Total:
        """Add up masked replies. If a site drops out, the others send theirs under new masks."""
        sending = self._sending(request)
        asked, lost = len(sending.nodes), dict[str, str]()
        while True:
            total = add_up(request.name, self._answers(sending, lost), WORD)
            if len(total.reports) == len(sending.nodes):
                break
            rest = {node: one for node, one in sending.nodes.items() if one.name not in lost}
            self._require_enough(sending, asked, lost)
            sending = self._addressed(request, rest)
        self._note_lost(sending.task, lost)
        whole = {str(report.pop("whole")) for report in total.reports.values()}
        if len(whole) > 1:
            raise FederationError(
                f"The sites answered '{request.name}' with integers and fractions under one name, "
                "which a secure sum cannot add. Give each array one type."
            )
        if request.reads is not Reads.HELD_OUT and len(sending.nodes) == 2:
            self._note_once(_TWO)
        bits = self.settings.fraction_bits
        return Total(ring.decode(total.arrays, bits, json.loads(whole.pop())), total.reports)

    def replies(self, request: Statistic) -> Iterator[tuple[str, Reply]]:
        if request.summed:
            raise FederationError(
                f"Under secure aggregation, '{request.name}' cannot be asked of a site alone. Use "
                "`sum`, or leave privacy.secure_aggregation out."
            )
        return super().replies(request)

    def _addressed(self, request: Statistic, nodes: Mapping[int, Member]) -> Sending:
        task = request.task()
        if not request.summed:
            return Sending(task, nodes)
        if request.reads is Reads.TRAINING and len(nodes) < 2:
            raise FederationError(
                "A secure sum hides a site among others, and only one is left. Wait for another."
            )
        if request.reads is Reads.TRAINING and not self.privacy.dp:
            self._require_hidden(request, nodes)
        config: Report = {
            "roster": json.dumps([member.key for member in nodes.values()]),
            "nonce": f"{self.grid.salt} {next(self.sums)}",
            "high_precision": int(task.high_precision),
        }
        return Sending(replace(task, config=task.config | config, expects=None), nodes)

    def _require_hidden(self, request: Statistic, nodes: Mapping[int, Member]) -> None:
        """Refuse a sum in which a site that insists on secure sums alone adds to some part."""
        insisting = [member.name for member in self.members if member.insists]
        if insisting and self.nodes.keys() & self.grid.left_out:
            raise FederationError(
                f"{listed(insisting)} requires secure aggregation, and without DP that takes the "
                "same sites in every sum. Wait for them all, or start a study without the silent "
                "one, with --sites and another folder."
            )
        parts = {member: request.parts_from(member.holdings) for member in nodes.values()}
        adding = Counter(part for own in parts.values() for part in own)
        for member in (one for one, own in parts.items() if any(adding[p] == 1 for p in own)):
            if member.insists:
                raise FederationError(
                    f"Site '{member.name}' requires secure aggregation, and no other site has its "
                    f"classes or masks, so '{request.name}' would show its own part. Set "
                    "privacy.dp.epsilon, add a site that has them, or have it ease its policy."
                )
            self._note_once(_LONE.format(request.name))

    def _require_enough(self, sending: Sending, asked: int, lost: Mapping[str, str]) -> None:
        """Stop unless the sum may be made again without the sites that it has lost."""
        task, wanted = sending.task, sites_needed(self.settings.threshold, asked)
        if self.max_missing is not None:
            wanted = max(wanted, asked - self.max_missing)
        # Should a lost reply arrive after all, the two totals would differ by that site's part.
        is_exact = not self.privacy.dp and STATISTICS[task.name].reads is Reads.TRAINING
        insists = is_exact and any(member.insists for member in sending.nodes.values())
        if asked - len(lost) >= wanted and not insists:
            return
        require_no_failure(task, lost)
        remedy = "Bring them back and run again"
        if not insists:
            remedy += ", or lower privacy.secure_aggregation.threshold"
        raise FederationError(
            f"The secure sum of '{task.name}' takes {asked if insists else wanted} of {asked} "
            f"sites, and lost {listed(list(lost))}. No update was revealed. {remedy}."
        )

    def _note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
