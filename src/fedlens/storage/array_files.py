"""Named arrays with a few JSON facts, in a safetensors file that is written whole or not at all."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedlens.errors import StorageError
from fedlens.storage.files import require_version, staged, writing

FORMAT_VERSION = 1


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], facts: Any = None) -> None:
    header = {"format_version": str(FORMAT_VERSION), "facts": json.dumps(facts)}
    # safetensors writes an array's memory as it lies, whatever its strides.
    plain = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    with writing(path.parent), staged(path) as scratch:
        try:
            save_file(plain, scratch, header)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata()
            require_version(path, int(header["format_version"]), FORMAT_VERSION)
            names = file.keys()
            return {key: file.get_tensor(key) for key in names}, json.loads(header["facts"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise StorageError(
            f"{path} is missing or damaged. Restore it from a copy, or delete its run's folder "
            "to start that run again."
        ) from error
