"""A site's privacy ledger. Entries are only ever added, and each before its reply leaves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedlens.errors import StorageError
from fedlens.models.checkpoint import Arrays
from fedlens.privacy.accounting import Charge
from fedlens.storage.array_files import read_arrays, write_arrays
from fedlens.storage.files import make_durable, read_entry, write_document, writing

FORMAT_VERSION = 1
ENTRIES = "ledger.json"
_EARLIER = "an earlier run"


class Ledger:
    """The newest reply to each task is kept, so that a retry costs nothing.

    A real site has one ledger for all runs, and each run's entries carry its `marks`.
    """

    def __init__(self, folder: Path, marks: Mapping[str, Any] | None = None) -> None:
        self._folder, self._file, self._marks = folder, folder / ENTRIES, dict(marks or {})
        self._prefix = f"{self._marks['run']}-" if marks else ""

    @property
    def all_entries(self) -> list[dict[str, Any]]:
        """Each has its `task`, `round`, `request` and the fields of a charge."""
        if not self._file.exists() and not any(self._folder.glob("*.safetensors")):
            return []
        return read_entry(self._file, FORMAT_VERSION, "entries", list)

    @property
    def entries(self) -> list[dict[str, Any]]:
        """The entries of this run."""
        return [entry for entry in self.all_entries if entry.get("run") == self._marks.get("run")]

    @property
    def charges(self) -> list[Charge]:
        return self.charges_of(self.entries)

    def charges_of(self, entries: list[dict[str, Any]]) -> list[Charge]:
        try:
            return [Charge(*(entry[key] for key in Charge._fields)) for entry in entries]
        except (KeyError, TypeError) as error:
            raise StorageError(f"{self._file} is damaged. Restore it from a copy.") from error

    def admits(self, charges: list[Charge]) -> bool:
        """Return whether this run may come to these charges, whatever its own budget."""
        return True

    def paid_reply(self, task: str, request: str) -> Arrays | None:
        """Return the stored reply to this request, if it was paid for.

        A reply that was stored, and whose charge was not, has never left and does not count.
        """
        file = self._reply_file(task, request)
        return read_arrays(file)[0] if self._has_paid(task, request) and file.exists() else None

    def pay(self, task: str, number: int, request: str, charge: Charge, reply: Arrays) -> None:
        entries, file = self.all_entries, self._reply_file(task, request)
        entry = {"task": task, "round": number, "request": request, **charge._asdict()}
        self.open()
        if self._has_paid(task, request):
            # That older entry would pass for this reply's, should we die between the two writes.
            self._write([*entries, entry | self._marks])
            write_arrays(file, reply)
        else:
            write_arrays(file, reply)
            self._write([*entries, entry | self._marks])
        for older in set(self._folder.glob(self._reply_file(task, "*").name)) - {file}:
            older.unlink()

    @property
    def carried_over(self) -> list[Charge]:
        return self.charges_of([entry for entry in self.entries if entry["task"] == _EARLIER])

    def carry_over(self, entries: list[dict[str, Any]]) -> None:
        """Begin with what the run that this one continues has spent."""
        if not self.all_entries:
            self._write([entry | {"task": _EARLIER, "round": 0} for entry in entries])

    def open(self) -> None:
        """Create the ledger. From now on, a missing file is a loss and not a fresh start."""
        if not self.all_entries:
            self._write([])

    def forget_replies(self) -> None:
        for file in self._folder.glob(self._reply_file("*", "*").name):
            file.unlink()

    def _has_paid(self, task: str, request: str) -> bool:
        return any((entry["task"], entry["request"]) == (task, request) for entry in self.entries)

    def _write(self, entries: list[dict[str, Any]]) -> None:
        with writing(self._folder):
            write_document(self._file, FORMAT_VERSION, {"entries": entries})
            make_durable(self._file)

    def _reply_file(self, task: str, request: str) -> Path:
        return self._folder / f"{self._prefix}{task}-{request}.safetensors"
