"""A grid over files. Each command goes through the study again, with the replies so far.

The coordinator's work is a function of the params and the replies. So it needs no other state, and
a command that is killed at any point can simply be repeated.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property

from fedlens.deploy.coordinator.folder import CERTIFICATE, CoordinatorFolder
from fedlens.deploy.coordinator.grid import DeployedGrid, Requests
from fedlens.deploy.coordinator.study import Study
from fedlens.deploy.envelope import Label, put
from fedlens.deploy.wire import Part, from_bytes, to_bytes
from fedlens.errors import Awaiting, FederationError
from fedlens.federation.secure.keys import public_key
from fedlens.params import Params
from fedlens.storage.files import reading, writing

_FIRST_NODE = 100


class FileGrid(DeployedGrid):
    replays = True

    def __init__(
        self,
        home: CoordinatorFolder,
        keys: Mapping[str, str],
        params: Params,
        study: Study,
        caught_up: Callable[[], object],
    ) -> None:
        """`caught_up` is called once the study is past what earlier commands have seen."""
        nodes = {name: _FIRST_NODE + place for place, name in enumerate(keys)}
        super().__init__(nodes, keys, params, study.id)
        self._home, self._study, self._caught_up, self._turn = home, study, caught_up, 0
        self._last: dict[str, str] = {}
        self._used: set[str] = set()

    @cached_property
    def salt(self) -> str:
        return self._study.id

    @property
    def left_out(self) -> Collection[int]:
        first = self._study.left_out
        return [
            n for n, name in self.names.items() if name in first and first[name] <= self._turn + 1
        ]

    def exchange(self, requests: Requests) -> Iterator[tuple[int, list[Part]]]:
        self._turn += 1
        contents, digests = {}, {}
        for node, messages in requests.items():
            name = self.names[node]
            about = {**self.header, "site": name, "turn": self._turn}
            contents[name] = to_bytes([Part("header", {}, about), *map(Part.of, messages)])
            digests[name] = hashlib.sha256(contents[name]).hexdigest()[:32]
        self._used.update(digests.values())
        if not all(self._study.reply_file(digest).exists() for digest in digests.values()):
            self._write(contents, digests)
            raise Awaiting
        if self._turn >= self._study.turn:
            self._caught_up()
        self._last |= digests
        for node in requests:
            with reading(file := self._study.reply_file(digests[self.names[node]])):
                replies = from_bytes(file.read_bytes())
            yield node, replies

    def _write(self, contents: Mapping[str, bytes], digests: Mapping[str, str]) -> None:
        """Note the requests that are due, and put those without a reply in the folder."""
        study, exchange = self._study, self._study.exchange
        if study.requests.keys() - self._used - {*study.withdrawn}:
            raise FederationError(
                "This study no longer comes to the requests that it has sent. Nothing was changed. "
                "Run it in the same project folder, with the same MLflow store and fedlens."
            )
        for name, digest in digests.items():
            number = 1 + sum(label.site == name for label in study.requests.values())
            new = Label(
                kind="request",
                site=name,
                study=study.id,
                number=number,
                request=digest,
                previous=self._last.get(name),
            )
            study.requests.setdefault(digest, new)
        study.due, study.turn = list(digests.values()), self._turn
        study.withdrawn = [digest for digest in study.withdrawn if digest not in study.due]
        study.save()
        with writing(exchange):
            for digest in study.withdrawn:
                (exchange / study.requests[digest].file_name).unlink(missing_ok=True)
        certificate = (self._home.path / CERTIFICATE).read_text()
        for request in study.awaited:
            if not (kept := study.folder / "requests" / request.file_name).exists():
                label = request.model_copy(update={"certificate": certificate})
                recipient = public_key(self.keys[request.site])
                sealed = label.seal(contents[request.site], self._home.key, recipient)
                put(kept.parent, kept.name, sealed)
            put(exchange, kept.name, kept.read_bytes())
