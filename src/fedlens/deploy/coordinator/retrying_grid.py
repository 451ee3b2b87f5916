"""A grid over real sites, which may be slow, cut off or restarted."""

import threading
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedlens.deploy.coordinator.grid import DeployedGrid, Requests
from fedlens.deploy.flower.link import UNDELIVERED, Link, link_errors
from fedlens.deploy.processes import Pace
from fedlens.deploy.site.own_fits import TrainAlone
from fedlens.deploy.wire import AWAITS_APPROVAL, SEVERAL, Part, unwrapped, wrapped
from fedlens.errors import FederationError, listed
from fedlens.params import Params
from fedlens.progress import log

_MOST_TRIES = 5
_SECONDS_FOR_A_PULL, _BETWEEN_REMINDERS = 0.5, 2.0


class _Pull:
    """Fetches one reply in a thread, since Flower waits minutes for an upload that was cut."""

    def __init__(self, grid: Grid, message_id: str) -> None:
        self.result: Future[list[Message]] = Future()
        threading.Thread(target=self._run, args=(grid, message_id), daemon=True).start()

    def _run(self, grid: Grid, message_id: str) -> None:
        try:
            self.result.set_result(list(grid.pull_messages([message_id])))
        except BaseException as error:
            self.result.set_exception(error)


@dataclass
class _Request:
    content: RecordDict
    kind: str
    seconds: float
    """What the site may take."""
    sent: Message | None = None
    connection: str | None = None
    """The site's, when it was sent; None if it is to be sent again."""
    pull: _Pull | None = None
    deadline: float = 0
    tries: int = 0
    unapproved: tuple[float, float] | None = None
    """When the site first and last said that a person must approve the study."""


class RetryingGrid(DeployedGrid):
    """A site that is given up on gets no reply. The channel decides whether to go on without it."""

    def __init__(
        self, link: Link, grid: Grid, keys: Mapping[str, str], params: Params, study: str
    ) -> None:
        known = link.sites()
        super().__init__({name: known[name].node for name in keys}, keys, params, study)
        self._link, self._grid, self._params = link, grid, params
        self._offline_since: dict[int, float] = {}

    def wait_for_all(self) -> None:
        pace = Pace()
        while absent := self.names.keys() - self._connections().keys():
            if any(map(self._is_gone, absent)):
                raise FederationError(
                    f"{listed(sorted(self.names[node] for node in absent))} did not come online. "
                    "Run fedlens site start there, or name the others with --sites."
                )
            pace.wait()

    def exchange(self, requests: Requests) -> Iterator[tuple[int, list[Part]]]:
        open_, pace = dict(self._wrapped(requests)), Pace()
        with link_errors():
            while open_:
                connections = self._connections()
                self._pull(open_.values())
                for node, request in list(open_.items()):
                    replies = self._replies(node, request)
                    if replies or not self._send_if_due(node, request, connections):
                        del open_[node]
                    if replies:
                        yield node, replies
                if open_:
                    pace.wait()

    def _wrapped(self, requests: Requests) -> Iterator[tuple[int, _Request]]:
        parcels: dict[int, ArrayRecord] = {}  # A task's sites share its arrays.
        for node, messages in requests.items():
            kinds, arrays = (
                [one.metadata.message_type for one in messages],
                messages[0].content["arrays"],
            )
            is_single = len(messages) == 1
            content = wrapped([*map(Part.of, messages)], self.header, parcels.get(id(arrays)))
            if is_single:
                parcels[id(arrays)] = content.array_records["arrays"]
            rounds = self._params.train.last_round if TrainAlone.message_type in kinds else 1
            seconds = self._params.deployment.timeout * rounds
            yield node, _Request(content, kinds[0] if is_single else SEVERAL, seconds)

    def _pull(self, requests: Collection[_Request]) -> None:
        """Start to fetch the replies, and wait a moment for them."""
        new = [one for one in requests if one.sent and one.connection and not one.pull]
        for request in new:
            assert request.sent
            request.pull = _Pull(self._grid, request.sent.metadata.message_id)
        wait([one.pull.result for one in new if one.pull], _SECONDS_FOR_A_PULL)

    def _replies(self, node: int, request: _Request) -> list[Part]:
        if not (request.pull and request.pull.result.done()):
            return []
        pulled, request.pull = request.pull.result.result(), None
        if not pulled:
            return []
        if not (reply := pulled[0]).has_error():
            return unwrapped(reply)
        if reply.error.reason == AWAITS_APPROVAL:
            now = time.monotonic()
            if not request.unapproved:
                log.info(f"Waiting for {self.names[node]}. {AWAITS_APPROVAL}")
            request.unapproved, request.tries = ((request.unapproved or (now,))[0], now), 0
            if now - request.unapproved[0] > self._params.deployment.timeout:
                return unwrapped(reply)
        elif reply.error.code not in UNDELIVERED:
            return unwrapped(reply)
        request.connection = None
        return []

    def _send_if_due(self, node: int, request: _Request, connections: dict[int, str]) -> bool:
        """Send it, or send it again, where that is due. False if no reply will come."""
        name, now = self.names[node], time.monotonic()
        if node not in connections:
            return not self._is_gone(node)
        if request.connection == connections[node]:
            if is_late := now > request.deadline:
                log.warning(f"{name} has not answered within deployment.timeout.")
            return not is_late
        if request.unapproved and now < request.unapproved[1] + _BETWEEN_REMINDERS:
            return True
        if request.tries == _MOST_TRIES:
            log.warning(f"{name} has lost the same message {_MOST_TRIES} times.")
            return False
        request.sent = Message(request.content, node, request.kind, ttl=request.seconds + 10)
        self._grid.push_messages([request.sent])
        request.connection, request.deadline = connections[node], time.monotonic() + request.seconds
        request.pull, request.tries = None, request.tries + 1
        return True

    def _connections(self) -> dict[int, str]:
        since = {at.node: at.since for at in self._link.sites().values() if at.since}
        for node, name in self.names.items():
            if node in since and self._offline_since.pop(node, None) is not None:
                log.info(f"{name} is online")
            elif node not in since and node not in self._offline_since:
                self._offline_since[node] = time.monotonic()
                log.info(f"Waiting up to {self._params.deployment.rejoin:g} s for {name}")
        return since

    def _is_gone(self, node: int) -> bool:
        return time.monotonic() - self._offline_since[node] >= self._params.deployment.rejoin
