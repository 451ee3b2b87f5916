"""Arrays travel as one. Flower makes two signed requests for each, and a model has hundreds."""

import json

from flwr.app import Array, ArrayRecord, RecordDict


def parcel(arrays: ArrayRecord) -> ArrayRecord:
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
