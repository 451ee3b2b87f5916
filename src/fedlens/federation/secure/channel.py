"""The coordinator's side of a secure sum. It relays, adds, and learns the total alone."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from fedlens.errors import FederationError, listed
from fedlens.federation.channel import RESTARTED, Channel
from fedlens.federation.secure import primitives, ring
from fedlens.federation.sites import Member, Total, add_up
from fedlens.federation.statistic import Cost, Reads, Reply, Report, Size, Statistic, Task
from fedlens.models.checkpoint import Arrays
from fedlens.params.privacy import SecureAggregation
from fedlens.privacy.noise import WORD

_TWO = (
    "With two sites in a sum, each can infer the other's update from the new model, and the "
    "other's part of any total that it is sent or shown."
)
_LONE = "Only one site adds to some class or mask in '{}', so that part of the sum is its own."
_MOST_ATTEMPTS = 4


class OfferKeys(Statistic):
    name = "offer_keys"
    reads, size, cost, summed = Reads.NOTHING, Size.FEW, Cost.FREE, False
    reveals = "Two public keys for one secure sum"


class ShareKeys(Statistic):
    name = "share_keys"
    reads, size, cost, summed = Reads.MANIFEST, Size.FEW, Cost.OUTSIDE, False
    reveals = (
        "Sealed for each other site: shares of its mask seeds, and which classes or masks it adds "
        "to the sum. Under DP, it names no training class"
    )


class Unmask(Statistic):
    name = "unmask"
    reads, size, cost, summed = Reads.NOTHING, Size.FEW, Cost.FREE, False
    reveals = "For each site, a share of one of its seeds"


PHASES = (OfferKeys, ShareKeys, Unmask)
"""The messages around each masked reply. `MaskingSite` answers them."""


class _Interrupted(FederationError):
    pass


@dataclass(frozen=True)
class SecureChannel(Channel):
    settings: SecureAggregation

    @classmethod
    def over(cls, plain: Channel, settings: SecureAggregation) -> "SecureChannel":
        return cls(plain.grid, plain.nodes, plain.traffic, plain.notes, plain.max_missing, settings)

    def sum(self, request: Statistic) -> Total:
        """Add up masked replies. No phase can be repeated, so after a restart it begins anew."""
        for _ in range(_MOST_ATTEMPTS - 1):
            with suppress(_Interrupted):
                return self._attempt(request)
        return self._attempt(request)

    def _attempt(self, request: Statistic) -> Total:
        task = request.task()
        config = task.config | {"high_precision": int(task.high_precision)}
        task = replace(task, config=config, expects=None)
        attempt = _Attempt(self, task)
        roster = attempt.gather(OfferKeys, "keys", {"sites": len(self.nodes)})
        announced = config | {"task": task.name, "roster": json.dumps(roster)}
        sealed = attempt.gather(ShareKeys, "sealed", announced)

        def shares_for(member: Member) -> Report:
            return {"shares": json.dumps({one: sealed[one][_id(member)] for one in sealed})}

        masked = ((member.name, reply) for member, reply in attempt.phase(task, shares_for))
        total = add_up(task.name, masked, WORD)
        survivors = list(map(_id, attempt.present))
        whole = {str(report.pop("whole")) for report in total.reports.values()}
        is_lone = max(int(report.pop("lone")) for report in total.reports.values())
        if len(whole) > 1:
            raise FederationError(
                f"The sites answered '{task.name}' with integers and fractions under one name, "
                "which a secure sum cannot add. Give each array one type."
            )

        shares = attempt.gather(Unmask, "shares", {"survivors": json.dumps(survivors)})
        places = {list(roster).index(holder): held for holder, held in shares.items()}
        places = dict(islice(places.items(), attempt.needed))
        seeds = {
            peer: primitives.combine({place: held[peer] for place, held in places.items()})
            for peer in sealed
        }
        _remove_masks(total.arrays, seeds, survivors, roster)
        self.notes.extend(attempt.notes(total.reports))
        if request.reads is not Reads.HELD_OUT:
            applies = {_TWO: len(survivors) == 2, _LONE.format(task.name): is_lone}
            self.notes.extend(note for note in applies if applies[note] and note not in self.notes)
        bits = self.settings.fraction_bits
        return Total(ring.decode(total.arrays, bits, json.loads(whole.pop())), total.reports)


class _Attempt:
    """Who is still there, from phase to phase."""

    def __init__(self, channel: SecureChannel, task: Task) -> None:
        self._channel, self._task, self._id = channel, task, uuid.uuid4().hex
        self.present = channel.members
        self.needed = primitives.sites_needed(channel.settings.threshold, len(self.present))
        if channel.max_missing is not None:
            self._wanted = max(self.needed, len(self.present) - channel.max_missing)
        else:
            self._wanted = self.needed
        self._lost: dict[str, str] = {}

    def gather(self, phase: type[Statistic], field: str, config: Report) -> dict[str, Any]:
        replies = self.phase(Task(phase.name, config=config), lambda _: {})
        return {_id(member): json.loads(str(reply.report[field])) for member, reply in replies}

    def phase(
        self, task: Task, config_for: Callable[[Member], Report]
    ) -> Iterator[tuple[Member, Reply]]:
        asked = self._channel.where(set(self.present).__contains__)
        task = replace(task, config=task.config | {"attempt": self._id})
        yield from asked.answers(task, config_for, self._lost)
        self.present = [member for member in self.present if member.name not in self._lost]
        if len(self.present) < self._wanted:
            lost = listed([f"{name} ({why})" for name, why in self._lost.items()])
            raise (_Interrupted if RESTARTED in self._lost.values() else FederationError)(
                f"The secure sum of '{self._task.name}' takes {self._wanted} of "
                f"{len(self._channel.members)} sites, and lost {lost}. No update was revealed. "
                "Bring them back and run again, or lower privacy.secure_aggregation.threshold."
            )

    def notes(self, added: Iterable[str]) -> list[str]:
        return [
            f"Site '{name}' dropped out of {self._task} ({why}). The sum is "
            + ("with it, since its part had arrived." if name in added else "without it.")
            for name, why in self._lost.items()
        ]


def _remove_masks(
    total: Arrays, seeds: dict[str, str], survivors: list[str], roster: dict[str, Any]
) -> None:
    """Take off each survivor's self mask and each dropout's pair masks, in place."""
    for peer, seed in seeds.items():
        if peer in survivors:
            ring.add_mask(total, bytes.fromhex(seed), negative=True)
        else:
            for survivor in survivors:
                key = primitives.agree(seed, roster[survivor]["pair"], "mask")
                ring.add_mask(total, key, negative=int(survivor) < int(peer))


def _id(member: Member) -> str:
    return str(member.position)
