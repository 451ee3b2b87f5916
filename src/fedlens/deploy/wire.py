"""What both ends of a deployed run must read alike, online and in files."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from safetensors.numpy import load, save

from fedlens import __version__
from fedlens.experiments.redaction import shareable_params
from fedlens.federation.channel import pack, unpack
from fedlens.federation.statistic import Report
from fedlens.models.checkpoint import Arrays, prefixed, under
from fedlens.params import Params

SECTIONS = ("seed", "data", "model", "train", "privacy", "evaluate")
"""Of the params, those that a site is told."""
SEVERAL, ERROR = "query.several", "error"
AWAITS_APPROVAL = "A person there has yet to approve this study, with fedlens site approve."
_REFUSED = 2
"""Flower's code for a ClientApp that has raised."""


class Part(NamedTuple):
    """One task, or the reply to it. A message or a file has one or several."""

    kind: str
    """Flower's message type, or `ERROR` with the `reason` among the scalars."""
    arrays: Arrays
    scalars: Report

    @classmethod
    def error(cls, reason: str) -> "Part":
        return cls(ERROR, {}, {"reason": reason})

    @classmethod
    def of(cls, message: Message) -> "Part":
        return cls(message.metadata.message_type, *unpack(message.content))

    def with_header(self, header: Mapping[str, int | float | str]) -> "Part":
        return self._replace(scalars={**self.scalars, **header})

    def in_reply_to(self, request: Message) -> Message:
        if self.kind == ERROR:
            return Message(Error(_REFUSED, str(self.scalars["reason"])), reply_to=request)
        return Message(pack(self.arrays, self.scalars), reply_to=request)


def study_header(params: Params) -> Report:
    """Return what goes with every message, so that a site that has restarted needs nothing else."""
    whole = shareable_params(params)
    tree = {section: whole[section] for section in SECTIONS}
    tree["data"]["sites"] = {name: source.role for name, source in params.data.sites.items()}
    for key in params.dp_defaults:
        del tree["train"][key]  # So that a site's own baseline gets the defaults without DP.
    if params.data.split.tests_all_folds:
        del tree["data"]["split"]["fold"]
    return {"version": __version__, "params": json.dumps(tree)}


def run_header(run_id: str, classes: Sequence[str], positive: str | None, frozen: str) -> Report:
    """Return what the sites must agree with. `frozen` is the digest of the frozen weights."""
    return {"run": run_id, "classes": json.dumps([classes, positive]), "frozen": frozen}


def to_bytes(parts: Sequence[Part]) -> bytes:
    """Encode parts as safetensors with a list in JSON, which hold numbers and text alone."""
    listing = json.dumps([[part.kind, part.scalars] for part in parts], sort_keys=True)
    arrays = {"parts": np.frombuffer(listing.encode(), np.uint8)}
    for number, part in enumerate(parts):
        arrays |= prefixed(str(number), part.arrays)
    return _saved(arrays)


def from_bytes(data: bytes) -> list[Part]:
    arrays = _loaded(data)
    listing = enumerate(json.loads(arrays["parts"].tobytes()))
    return [Part(kind, under(str(at), arrays), dict(scalars)) for at, (kind, scalars) in listing]


def wrapped(parts: Sequence[Part], header: Report, parcel: ArrayRecord | None = None) -> RecordDict:
    """Return the content of one message. `parcel` is that of the same arrays for another site."""
    if len(parts) > 1:
        return RecordDict({"arrays": _parcel(to_bytes(parts)), "scalars": ConfigRecord({**header})})
    ((_, arrays, scalars),) = parts
    if parcel is None:
        parcel = _parcel(_saved(arrays)) if arrays else ArrayRecord()
    return RecordDict({"arrays": parcel, "scalars": ConfigRecord({**scalars, **header})})


def unwrapped(message: Message) -> list[Part]:
    """Return the parts of a message, each with the header."""
    if message.has_error():
        return [Part.error(message.error.reason or "an error")]
    kind, joined = message.metadata.message_type, message.content.array_records["arrays"]
    scalars = cast(Report, dict(message.content.config_records["scalars"]))
    if kind == SEVERAL:
        return [part.with_header(scalars) for part in from_bytes(joined["parcel"].data)]
    return [Part(kind, _loaded(joined["parcel"].data) if joined else {}, scalars)]


def _parcel(data: bytes) -> ArrayRecord:
    """Make one array of many, since Flower makes two signed requests for each."""
    return ArrayRecord({"parcel": Array("uint8", (len(data),), "safetensors", data)})


def _saved(arrays: Arrays) -> bytes:
    return save({key: np.asarray(array, order="C") for key, array in arrays.items()})


def _loaded(data: bytes) -> Arrays:
    return dict(sorted(load(data).items()))
