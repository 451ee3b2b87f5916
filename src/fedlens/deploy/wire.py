"""What both ends of a deployed run must read alike."""

import json

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from safetensors.numpy import load, save

from fedlens import __version__
from fedlens.experiments.redaction import shareable_params
from fedlens.federation.statistic import Report
from fedlens.params import Params

SECTIONS = ("seed", "data", "model", "train", "privacy", "evaluate")
"""Of the params, those that a site is told."""


def study_header(params: Params) -> Report:
    """Return what goes with every message, so that a site that has restarted needs nothing else."""
    whole = shareable_params(params)
    tree = {section: whole[section] for section in SECTIONS}
    tree["data"]["sites"] = {name: source.role for name, source in params.data.sites.items()}
    for key in params.dp_defaults:
        del tree["train"][key]  # So that a site's own baseline gets the defaults without DP.
    return {"version": __version__, "params": json.dumps(tree)}


def run_header(run_id: str, classes: tuple[str, ...], positive: str | None) -> Report:
    return {"run": run_id, "classes": json.dumps([classes, positive])}


def parcel(arrays: ArrayRecord) -> ArrayRecord:
    """Join arrays into one. Flower makes two signed requests for each, and a model has hundreds."""
    if not arrays:
        return arrays
    data = save({key: np.asarray(array.numpy(), order="C") for key, array in arrays.items()})
    return ArrayRecord({"parcel": Array("uint8", (len(data),), "safetensors", data)})


def wrapped(content: RecordDict, parcelled: ArrayRecord | None = None) -> RecordDict:
    arrays = parcel(content.array_records["arrays"]) if parcelled is None else parcelled
    return RecordDict({"arrays": arrays, "scalars": content["scalars"]})


def unwrapped(content: RecordDict) -> RecordDict:
    joined = content.array_records["arrays"].get("parcel")
    arrays = sorted(load(joined.data).items()) if joined else ()
    record = ArrayRecord({key: Array(array) for key, array in arrays})
    return RecordDict({"arrays": record, "scalars": content["scalars"]})
