"""Who really adds to each part of a secure sum. A part with one contributor hides nothing.

Each site tells its peers, with the sealed shares that the coordinator cannot read, and all judge alike.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedlens.federation.statistic import STATISTICS, Reads, Report
from fedlens.storage.files import read_entry, write_document, writing

_ROSTERS, _VERSION = "rosters.json", 1


class Claim(NamedTuple):
    """Its flags are 0 or 1, so that the sealed text's length tells nothing."""

    task: str
    parts: list[int]
    same_participants: int
    """Whether these are the sites of its first such sum. Two rosters would differ by a site."""
    real: int
    requires_secagg: int


@dataclass(frozen=True)
class Participants:
    claims: dict[str, Claim]

    @classmethod
    def of(cls, opened: Mapping[str, Mapping[str, Any]]) -> "Participants":
        return cls({peer: Claim(*content["claim"]) for peer, content in opened.items()})

    @property
    def contributors(self) -> np.ndarray:
        """The number of contributors to each part."""
        return np.sum([claim.parts for claim in self.claims.values()], axis=0)

    @property
    def has_single_contributor(self) -> bool:
        return bool((self.contributors == 1).any())

    @property
    def hides_everyone(self) -> bool:
        return not self.has_single_contributor and all(
            c.same_participants for c in self.claims.values()
        )

    def may_open(self, survivors: Collection[str]) -> bool:
        """Return whether the sum may be opened. Every site checks this, for all."""
        left, claims = Participants({n: self.claims[n] for n in survivors}), self.claims.values()
        if not any(_is_of_held_out(claim.task) for claim in claims):
            return left == self or not any(claim.requires_secagg for claim in claims)
        was_fine = self.hides_everyone and any(claim.real for claim in claims)
        return not (was_fine and left.has_single_contributor)


@dataclass(frozen=True)
class Contributor:
    folder: Path
    parts: Callable[[str, Report], list[bool]] = lambda *_: [True]
    real: bool = False
    requires_secagg: bool = False
    """Whether its policy requires secure aggregation."""

    def claim(self, task: str, config: Report, roster: Collection[str]) -> Claim:
        split = str(config.get("split", "val")) if _is_of_held_out(task) else "train"
        usual = not self.real or len(roster) < 2 or self._first(split, roster) == sorted(roster)
        parts = [*map(int, self.parts(task, config))]
        return Claim(task, parts, int(usual), int(self.real), int(self.requires_secagg))

    def objection(
        self, task: str, config: Report, me: str, participants: Participants
    ) -> str | None:
        """Return why it sends nothing. Of held-out images it sends what it would send alone."""
        own = participants.claims[me]
        is_agreed = all(claim.task == task for claim in participants.claims.values())
        if not is_agreed or own.parts != self.parts(task, config):
            return f"'{task}' is not the sum that was announced"
        if _is_of_held_out(task) or not self.requires_secagg:
            return None
        if (participants.contributors[np.flatnonzero(own.parts)] == 1).any():
            return f"no other site has its classes or masks, so '{task}' would show its own part"
        if self._first("train", participants.claims) != sorted(participants.claims):
            return "its policy wants the same sites in every sum of a run"
        return None

    def _first(self, split: str, roster: Collection[str]) -> list[str]:
        file = self.folder / _ROSTERS
        known = read_entry(file, _VERSION, "rosters", dict) if file.exists() else {}
        if split not in known:
            with writing(self.folder):
                write_document(file, _VERSION, {"rosters": known | {split: sorted(roster)}})
        return known.get(split, sorted(roster))


def _is_of_held_out(task: str) -> bool:
    return task in STATISTICS and STATISTICS[task].reads is Reads.HELD_OUT
