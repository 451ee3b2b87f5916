"""What both ends of a deployed run must read alike."""

import json
from typing import Any, Literal

from pydantic import Field

from fedlens import __version__
from fedlens.experiments.redaction import shareable_params
from fedlens.params import Params
from fedlens.params.privacy import DEFAULTED_UNDER_DP
from fedlens.storage.records import Record
from fedlens.strategies.protocol import Report

SECTIONS = ("seed", "data", "model", "train", "privacy", "evaluate")
"""Of the params, those that a site is told."""

Model = Literal["trained", "alone", "warmed", "own_warmed"]


class View(Record):
    """Which of a site's stored scores a task is about, and how they are to be read."""

    model: Model = "trained"
    temperature: float = 1.0
    threshold: float | None = None
    unit: Literal["image", "patient"] = "image"


class Views(Record):
    usual: View = View()
    own: dict[str, View] = Field(default_factory=dict)

    def of(self, site: str) -> View:
        return self.own.get(site, self.usual)

    def changed(self, **changes: Any) -> "Views":
        own = {site: view.model_copy(update=changes) for site, view in self.own.items()}
        return Views(usual=self.usual.model_copy(update=changes), own=own)


def study_header(params: Params) -> Report:
    """It goes with every message, so that a site that has restarted needs nothing else."""
    whole = shareable_params(params)
    tree = {section: whole[section] for section in SECTIONS}
    tree["data"]["sites"] = {name: source.role for name, source in params.data.sites.items()}
    for key in set(DEFAULTED_UNDER_DP) - params.train.model_fields_set:
        del tree["train"][key]  # So that a site's own baseline gets the defaults without DP.
    return {"version": __version__, "params": json.dumps(tree)}


def run_header(run_id: str, classes: tuple[str, ...], positive: str | None) -> Report:
    return {"run": run_id, "classes": json.dumps([classes, positive])}
