"""The parts of a report, which a page, a paper and a notebook each show in their own way."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fedlens.display.plots.style import Chart
from fedlens.display.table import Table


class Lead(NamedTuple):
    """A paragraph that begins in bold."""

    start: str
    text: str

    def __str__(self) -> str:
        return f"{self.start} {self.text}"


class Linked(NamedTuple):
    """A figure of patients. It is kept outside the report's folder, so no copy of that has it."""

    chart: Chart


Item = Table | Chart | Linked | Lead | str


@dataclass
class Section:
    """A part of the report, which a notebook's cell shows too."""

    title: str
    items: dict[str, Item] = field(default_factory=dict)
    """In order, each under the stem of its files."""
    local: bool = False
    """Whether it shows single images or a label sheet's values, and so stays out of MLflow."""
    local_items: frozenset[str] = frozenset()
    """Those that do, in a section that otherwise does not."""

    def is_shareable(self, name: str) -> bool:
        return not (self.local or name in self.local_items)
