"""The sites as a coordinator knows them, and the two ways to ask them: `sum` and `ask`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fedlens.errors import FederationError
from fedlens.federation.statistic import Reply, Report, Statistic
from fedlens.models.checkpoint import Arrays


@dataclass(frozen=True)
class Total:
    arrays: Arrays
    reports: dict[str, Report]


class Holdings(NamedTuple):
    """What a site has to add to a sum without noise. Under DP it tells none of this."""

    classes: tuple[str, ...] = ()
    has_masks: bool = False
    has_a_head: bool = False
    """Whether it can solve for a head of its own."""


@dataclass(frozen=True)
class Member:
    name: str
    position: int
    """Its place in every sum, and its part in every seed."""
    train_images: int
    val_images: int
    holdings: Holdings = field(default_factory=Holdings)
    key: str = ""
    """Its public key, from which the others derive the masks of a secure sum."""
    insists: bool = False
    """Whether its policy requires secure aggregation."""


@dataclass
class Traffic:
    """Payload bytes, without the transport's framing."""

    down: int = 0
    up: int = 0


class Sites(ABC):
    """All that a coordinator knows of the sites."""

    traffic: Traffic
    notes: list[str]
    """Of sites that a sum went on without."""

    @property
    @abstractmethod
    def members(self) -> Sequence[Member]: ...

    @abstractmethod
    def where(self, condition: Callable[[Member], object]) -> Self:
        """Return those of the sites that meet a condition."""

    @abstractmethod
    def replies(self, request: Statistic) -> Iterator[tuple[str, Reply]]:
        """Yield each site's reply in turn, so that memory does not grow with their number."""

    def expect(self, request: Statistic) -> None:
        """Announce a request, which real sites then answer in one reply with the next."""
        return

    def sum(self, request: Statistic) -> Total:
        """Add the sites' arrays, in site order and in float64."""
        return add_up(request.name, self.replies(request), np.float64)

    def ask(self, request: Statistic) -> dict[str, Reply]:
        """Return one reply for each site."""
        return dict(self.replies(request))


@dataclass(frozen=True)
class DirectSites(Sites):
    """Sites in this process, which answer without any message."""

    by_member: Mapping[Member, object]
    traffic: Traffic = field(default_factory=Traffic)
    notes: list[str] = field(default_factory=list)

    @property
    def members(self) -> list[Member]:
        return list(self.by_member)

    def where(self, condition: Callable[[Member], object]) -> Self:
        return replace(self, by_member={m: s for m, s in self.by_member.items() if condition(m)})

    def replies(self, request: Statistic) -> Iterator[tuple[str, Reply]]:
        for member, site in self.by_member.items():
            yield member.name, request.model_copy(update={"position": member.position}).answer(site)


def add_up(statistic: str, replies: Iterable[tuple[str, Reply]], dtype: Any) -> Total:
    total = Total({}, {})
    for name, reply in replies:
        if not total.reports:
            total.arrays.update({key: np.zeros(a.shape, dtype) for key, a in reply.arrays.items()})
        elif shapes_of(reply.arrays) != shapes_of(total.arrays):
            raise FederationError(
                f"The sites '{next(iter(total.reports))}' and '{name}' answered '{statistic}' with "
                "arrays of different names or shapes. Give both the same params and code."
            )
        for key, array in reply.arrays.items():
            total.arrays[key] += array
        total.reports[name] = reply.report
    return total


def shapes_of(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {key: array.shape for key, array in arrays.items()}
