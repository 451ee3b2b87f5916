"""What a site remembers from one message to the next. It is on the site's disk, and never sent."""

from pathlib import Path

from fedlens.models.checkpoint import Arrays
from fedlens.storage.array_files import read_arrays, write_arrays


class SiteMemory:
    """One file for each round in which the site trained, so that a round can be run again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def recall(self, after_round: int) -> Arrays:
        newest = self._newest(after_round)
        return {} if newest is None else read_arrays(self._file(newest))[0]

    def has(self, round_number: int, up_to: int | None = None) -> bool:
        """Or, `up_to` a later round, one whose reply the coordinator never got."""
        return (self._newest(up_to or round_number) or 0) >= round_number

    def keep(self, arrays: Arrays, round_number: int, kept_round: int) -> None:
        """Also forget all but this round, the one before, and the one whose model is kept."""
        if not arrays:
            return
        write_arrays(self._file(round_number), arrays)
        needed = {round_number, self._newest(round_number - 1), self._newest(kept_round)}
        for number in set(self._rounds()) - needed:
            self._file(number).unlink()

    def recall_named(self, name: str) -> Arrays:
        file = self._folder / f"{name}.safetensors"
        return read_arrays(file)[0] if file.exists() else {}

    def keep_named(self, name: str, arrays: Arrays) -> None:
        """What belongs to no round."""
        write_arrays(self._folder / f"{name}.safetensors", arrays)

    def _newest(self, up_to: int) -> int | None:
        return max((number for number in self._rounds() if number <= up_to), default=None)

    def _rounds(self) -> list[int]:
        return [int(path.stem[6:]) for path in self._folder.glob("round-*.safetensors")]

    def _file(self, number: int) -> Path:
        return self._folder / f"round-{number}.safetensors"
