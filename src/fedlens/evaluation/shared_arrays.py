"""The fitted arrays in all that a run stores for sharing."""

import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from mlflow.artifacts import download_artifacts
from safetensors.numpy import load_file

from fedlens.experiments.run import SUMS, Run
from fedlens.experiments.store import store_errors
from fedlens.models.bundle import OWN_FILE
from fedlens.models.checkpoint import LESION_HEAD, Arrays
from fedlens.storage.files import reading, signature
from fedlens.storage.locations import file_of, tracking_uri


@dataclass
class SharedArray:
    name: str
    values: np.ndarray
    client: str | None
    """Whose images alone it is made from."""
    siblings: Arrays
    """All that its file holds, or that its task came with."""
    places: list[str] = field(default_factory=list)


def shared_arrays(run: Run) -> list[SharedArray]:
    """List each distinct array once, with all its places. Backbones and constants are left out."""
    found: dict[tuple[str | None, bytes], SharedArray] = {}
    for place, client, arrays in _files(run):
        for name, values in arrays.items():
            if is_fitted(name, values):
                key = (client, hashlib.sha256(values.tobytes()).digest())
                one = found.setdefault(key, SharedArray(name, values, client, arrays))
                one.places += [place] * (place not in one.places)
    return list(found.values())


def is_fitted(name: str, values: np.ndarray) -> bool:
    """Return whether an array may be a statistic of the images' features."""
    is_backbone = "branch." in name and not name.endswith(LESION_HEAD[0])
    return not is_backbone and values.size > 1 and bool(np.ptp(values.astype(float)))


def _files(run: Run) -> Iterator[tuple[str, str | None, Arrays]]:
    yield from _bundle("the model folder", run.model_dir, run)
    if (file := run.folder / SUMS).exists():
        yield "the sums", None, _read(file)
    owners = {f"export-{signature(name)[:8]}": name for name in run.bundle.clients}
    for file in sorted(run.folder.glob("export*/model.onnx")):
        yield "an export", owners.get(file.parent.name), _read_onnx(file)
    if run.model_uri and (folder := file_of(run.model_uri)):
        yield from _bundle("MLflow", folder / "bundle", run)
    elif run.model_uri:
        with tempfile.TemporaryDirectory() as scratch, store_errors():
            copy = download_artifacts(run.model_uri, dst_path=scratch, tracking_uri=tracking_uri())
            yield from _bundle("MLflow", Path(copy, "bundle"), run)


def _bundle(place: str, folder: Path, run: Run) -> Iterator[tuple[str, str | None, Arrays]]:
    owners = {OWN_FILE.format(number): name for number, name in enumerate(run.bundle.clients, 1)}
    for file in sorted(folder.glob("*.safetensors")):
        if not file.name.startswith("frozen-"):
            yield place, owners.get(file.name), _read(file)


def _read(file: Path) -> Arrays:
    with reading(file):
        return load_file(file)


def _read_onnx(file: Path) -> Arrays:
    """Read the head and the limits. The exporter has renamed much of the backbone."""
    import onnx  # It is an extra, which whoever has exported has.

    tensors = onnx.load(file).graph.initializer
    fitted = (one for one in tensors if one.name.startswith(("network.head.", "checks.")))
    return {one.name.removeprefix("network."): onnx.numpy_helper.to_array(one) for one in fitted}
