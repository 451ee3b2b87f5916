"""What a coordinator remembers of a study between its commands."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, Field

from fedlens.deploy.coordinator.folder import CoordinatorFolder
from fedlens.deploy.envelope import Label
from fedlens.errors import short_path
from fedlens.storage.files import read_document, reading, write_document, writing

FORMAT_VERSION = 1
_FILE = "study.json"


class Study(BaseModel):
    folder: Path = Field(exclude=True)
    key: str
    """It stands for the params and the sites, so that the same command finds the study again."""
    epsilon_left: dict[str, float] = {}
    """What each site had before the study. If that goes on after a break, a site has less."""
    run: str | None = None
    """The id of the run that it has ended with."""
    exchange: Path = Path()
    """By files: the folder that it has used last."""
    requests: dict[str, Label] = {}
    """All that it has written, by their digests."""
    withdrawn: list[str] = []
    due: list[str] = []
    """The requests of the exchange that it waits at."""
    turn: int = 0
    """The number of that exchange."""
    left_out: dict[str, int] = {}
    """For a site that was given up on, the first exchange without it."""
    read: dict[str, str] = {}
    """The name of each reply that was read, with the digest of its request."""

    @classmethod
    def all(cls, home: CoordinatorFolder) -> list["Study"]:
        studies = []
        for file in sorted(home.path.glob(f"studies/*/{_FILE}"), key=os.path.getmtime):
            with reading(file):
                studies.append(cls(folder=file.parent, **read_document(file, FORMAT_VERSION)))
        return studies

    @classmethod
    def unfinished_or_new(cls, home: CoordinatorFolder, key: str) -> "Study":
        known = [study for study in cls.all(home) if study.key == key and not study.run]
        return known[-1] if known else cls(folder=home.path / "studies" / uuid.uuid4().hex, key=key)

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def awaited(self) -> list[Label]:
        return [self.requests[one] for one in self.due if not self.reply_file(one).exists()]

    def reply_file(self, request: str) -> Path:
        """Where the content of the reply to a request is kept."""
        return self.folder / "replies" / f"{request}.safetensors"

    def save(self) -> None:
        with writing(self.folder):
            write_document(self.folder / _FILE, FORMAT_VERSION, self.model_dump(mode="json"))

    def finish(self, run_id: str) -> None:
        self.run, self.due = run_id, []
        self.save()

    def status(self) -> Iterator[str]:
        """Yield who is awaited in a study by files."""
        exchange = self.exchange
        yield f"Study {self.id[:8]} is at exchange {self.turn}, in {short_path(exchange)}:"
        for request in map(self.requests.__getitem__, self.due):
            state = f"is awaited. Send it {request.file_name}"
            if request not in self.awaited:
                state = "has answered"
            elif (exchange / request.reply.file_name).exists():
                state = "has a reply in the folder, which the next run will read"
            yield f"  {request.site} {state}"
        yield from (f"  {name} is left out" for name in self.left_out)
