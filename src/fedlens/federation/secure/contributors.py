"""Who really adds to each part of a secure sum. A part with one contributor hides nothing.

Each site tells its peers, in the mail that the coordinator cannot read, and all judge alike.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedlens.federation.tasks import Reads, site_task
from fedlens.storage.files import read_entry, write_document, writing
from fedlens.strategies.protocol import Report

_ROSTERS, _VERSION = "rosters.json", 1


class Claim(NamedTuple):
    """Its flags are 0 or 1, so that the mail's length tells nothing."""

    task: str
    parts: list[int]
    usual_roster: int
    """Whether these are the sites of its first such sum. Two rosters would differ by a site."""
    real: int
    insists: int


@dataclass(frozen=True)
class Company:
    claims: dict[str, Claim]

    @classmethod
    def of(cls, mail: Mapping[str, Mapping[str, Any]]) -> "Company":
        return cls({peer: Claim(*letter["claim"]) for peer, letter in mail.items()})

    @property
    def contributors(self) -> np.ndarray:
        """Of each part."""
        return np.sum([claim.parts for claim in self.claims.values()], axis=0)

    @property
    def has_lone_part(self) -> bool:
        return bool((self.contributors == 1).any())

    @property
    def hides_everyone(self) -> bool:
        return not self.has_lone_part and all(c.usual_roster for c in self.claims.values())

    def may_open(self, survivors: Collection[str]) -> bool:
        """Every site checks this for all, since the others' shares could open the sum."""
        left, claims = Company({n: self.claims[n] for n in survivors}), self.claims.values()
        if not any(_is_of_held_out(claim.task) for claim in claims):
            return left == self or not any(claim.insists for claim in claims)
        was_fine = self.hides_everyone and any(claim.real for claim in claims)
        return not (was_fine and left.has_lone_part)


@dataclass(frozen=True)
class Contributor:
    folder: Path
    parts: Callable[[str, Report], list[bool]] = lambda *_: [True]
    real: bool = False
    insists: bool = False
    """Whether its policy requires secure aggregation."""

    def claim(self, task: str, config: Report, roster: Collection[str]) -> Claim:
        split = str(config.get("split", "val")) if _is_of_held_out(task) else "train"
        usual = not self.real or len(roster) < 2 or self._first(split, roster) == sorted(roster)
        parts = [*map(int, self.parts(task, config))]
        return Claim(task, parts, int(usual), int(self.real), int(self.insists))

    def objection(self, task: str, config: Report, me: str, company: Company) -> str | None:
        """Why it sends nothing. Of held-out images it can always send what it would send alone."""
        own = company.claims[me]
        is_agreed = all(claim.task == task for claim in company.claims.values())
        if not is_agreed or own.parts != self.parts(task, config):
            return f"'{task}' is not the sum that was announced"
        if _is_of_held_out(task) or not self.insists:
            return None
        if (company.contributors[np.flatnonzero(own.parts)] == 1).any():
            return f"no other site has its classes or masks, so '{task}' would show its own part"
        if self._first("train", company.claims) != sorted(company.claims):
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
    return site_task(task).reads is Reads.HELD_OUT
