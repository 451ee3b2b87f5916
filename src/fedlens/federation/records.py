"""Arrays and figures, to and from the content of a Flower message."""

from typing import cast

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedlens.federation.statistic import Report
from fedlens.models.checkpoint import Arrays


def pack(arrays: Arrays, scalars: Report) -> RecordDict:
    record = ArrayRecord({key: Array(array) for key, array in arrays.items()})
    return RecordDict({"arrays": record, "scalars": ConfigRecord(dict(scalars))})


def with_scalars(content: RecordDict, more: Report) -> RecordDict:
    """Return a copy that shares the arrays, so that a model is serialised once for all sites."""
    scalars = ConfigRecord({**content.config_records["scalars"], **more})
    return RecordDict({"arrays": content["arrays"], "scalars": scalars})


def unpack(content: RecordDict) -> tuple[Arrays, Report]:
    arrays = {key: array.numpy() for key, array in content.array_records["arrays"].items()}
    return arrays, cast(Report, dict(content.config_records["scalars"]))


def size_of(content: RecordDict) -> int:
    arrays, scalars = content.array_records["arrays"], content.config_records["scalars"]
    return arrays.count_bytes() + scalars.count_bytes()
