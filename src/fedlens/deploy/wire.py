"""What both ends of a deployed run must read alike."""

import json

from flwr.app import Array, ArrayRecord, RecordDict

from fedlens import __version__
from fedlens.experiments.redaction import shareable_params
from fedlens.federation.statistic import Report
from fedlens.params import Params
from fedlens.params.privacy import DEFAULTED_UNDER_DP

SECTIONS = ("seed", "data", "model", "train", "privacy", "evaluate")
"""Of the params, those that a site is told."""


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


def parcel(arrays: ArrayRecord) -> ArrayRecord:
    """Arrays travel as one. Flower makes two signed requests for each, and a model has hundreds."""
    if not arrays:
        return arrays
    index = [[key, a.dtype, a.shape, a.stype, len(a.data)] for key, a in arrays.items()]
    data = b"".join([json.dumps(index).encode(), b"\n", *(a.data for a in arrays.values())])
    return ArrayRecord({"parcel": Array("uint8", (len(data),), "fedlens.parcel", data)})


def wrapped(content: RecordDict, parcelled: ArrayRecord | None = None) -> RecordDict:
    arrays = parcel(content.array_records["arrays"]) if parcelled is None else parcelled
    return RecordDict({"arrays": arrays, "scalars": content["scalars"]})


def unwrapped(content: RecordDict) -> RecordDict:
    arrays = {}
    if found := content.array_records["arrays"].get("parcel"):
        start = found.data.index(b"\n") + 1
        for key, dtype, shape, stype, length in json.loads(found.data[:start]):
            arrays[key] = Array(dtype, tuple(shape), stype, found.data[start : start + length])
            start += length
    return RecordDict({"arrays": ArrayRecord(arrays), "scalars": content["scalars"]})
