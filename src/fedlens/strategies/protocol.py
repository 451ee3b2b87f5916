"""All that server code knows of the sites: two primitives, `sum` and `ask`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fedlens.models.checkpoint import Arrays

Scalar = int | float | str
Report = dict[str, Scalar]

WEIGHT = "weight"
"""The array in which a site adds the weight that it has applied to its other arrays."""
EXTRA = "extra"
"""The prefix of a task's arrays that belong to the strategy, and not to the model."""
REMEMBERS = "remembers"
"""In a report: the site has kept something of this round, which a resume will need."""
CLASS_COUNTS = "federation/class_counts"
"""The training images of each class at all sites, where the classes are balanced by them."""


@dataclass(frozen=True)
class Task:
    name: str
    arrays: Arrays = field(default_factory=dict)
    config: Report = field(default_factory=dict)
    expects: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The arrays that a reply must hold, with their shapes. It stays at the server."""
    fine: bool = False
    """Whether a secure sum spends twice the bytes on twice the digits, as a variance needs."""

    def __str__(self) -> str:
        number = self.config.get("round")
        return f"'{self.name}'" + ("" if number is None else f" in round {number}")


@dataclass(frozen=True)
class Reply:
    arrays: Arrays = field(default_factory=dict)
    report: Report = field(default_factory=dict)
    """Figures that the server sees for this site alone."""


Handler = Callable[[Arrays, Report], Reply]
Handlers = Mapping[str, Handler]
"""What a site answers, by task."""


@dataclass(frozen=True)
class Total:
    arrays: Arrays
    reports: dict[str, Report]


@dataclass(frozen=True)
class Member:
    name: str
    position: int
    """Its place in every sum, and its part in every seed."""
    train_images: int
    val_images: int


class Sites(Protocol):
    @property
    def members(self) -> Sequence[Member]: ...

    def sum(self, task: Task) -> Total:
        """Add the sites' arrays, in site order and in float64."""

    def ask(self, task: Task) -> dict[str, Reply]:
        """One reply for each site."""

    def where(self, condition: Callable[[Member], object]) -> "Sites":
        """The same primitives over some of the sites."""
