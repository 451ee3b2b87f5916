"""A site's privacy ledger. Entries are only ever added, and each before its reply leaves."""

from pathlib import Path
from typing import Any

from fedlens.errors import StorageError
from fedlens.models.checkpoint import Arrays
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import make_durable, read_document, write_document, writing
from fedlens.training.accounting import Charge

FORMAT_VERSION = 1
_ENTRIES = "ledger.json"


class Ledger:
    """The newest reply to each task is kept, so that a retry costs nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / _ENTRIES

    @property
    def entries(self) -> list[dict[str, Any]]:
        """Each has its `task`, `round`, `request` and the fields of a charge."""
        if not self._file.exists() and not any(self._folder.glob("*.safetensors")):
            return []
        return read_document(self._file, FORMAT_VERSION)["entries"]

    @property
    def charges(self) -> list[Charge]:
        try:
            return [Charge(*(entry[key] for key in Charge._fields)) for entry in self.entries]
        except (KeyError, TypeError) as error:
            raise StorageError(f"{self._file} is damaged. Restore it from a copy.") from error

    def paid_reply(self, task: str, request: str) -> Arrays | None:
        """A reply that was stored, and whose charge was not, has never left and does not count."""
        file = self._reply_file(task, request)
        paid = any((e["task"], e["request"]) == (task, request) for e in self.entries)
        return read_arrays(file)[0] if paid and file.exists() else None

    def pay(self, task: str, number: int, request: str, charge: Charge, reply: Arrays) -> None:
        entries, file = self.entries, self._reply_file(task, request)
        entry = {"task": task, "round": number, "request": request, **charge._asdict()}
        if not entries:
            self._write([])  # From now on, a missing file is a loss and not a fresh start.
        if any((e["task"], e["request"]) == (task, request) for e in entries):
            # That older entry would pass for this reply's, should we die between the two writes.
            self._write([*entries, entry])
            write_arrays(file, reply)
        else:
            write_arrays(file, reply)
            self._write([*entries, entry])
        for older in set(self._folder.glob(f"{task}-*.safetensors")) - {file}:
            older.unlink()

    def _write(self, entries: list[dict[str, Any]]) -> None:
        with writing(self._folder):
            write_document(self._file, FORMAT_VERSION, {"entries": entries})
            make_durable(self._file)

    def _reply_file(self, task: str, request: str) -> Path:
        return self._folder / f"{task}-{request}.safetensors"
