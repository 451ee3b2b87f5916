"""A part of the report, which a notebook's cell shows too."""

from dataclasses import dataclass, field

from fedlens.plots.style import Chart
from fedlens.report.table import Table

Item = Table | Chart | str


@dataclass
class Section:
    title: str
    items: dict[str, Item] = field(default_factory=dict)
    """In order, each under the stem of its files."""
    local: bool = False
    """Whether it shows single images or a label sheet's values, and so stays out of MLflow."""
