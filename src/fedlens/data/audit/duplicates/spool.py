"""A list that moves to a temporary file once it is large. Keypoints take 70 kB an image."""

import pickle
from collections.abc import Iterable, Sequence
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import Any, Self, TypeVar

from fedlens.errors import StorageError

Item = TypeVar("Item")

_BYTES_IN_MEMORY = 2**28


class Spool(Sequence[Item]):
    """Threads may read it at once. Its file has no name, and ends with the `with` block."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._starts: list[int] = []
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: Any) -> Any:
        with self._lock:
            self._file.seek(self._starts[number])
            return pickle.load(self._file)

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            try:
                self._starts.append(self._file.seek(0, 2))
                pickle.dump(item, self._file)
            except OSError as error:
                raise StorageError(
                    f"The search for duplicates cannot write a temporary file: {error.strerror}. "
                    "Free some space, or set TMPDIR to a folder that has 70 kB for each image."
                ) from error
