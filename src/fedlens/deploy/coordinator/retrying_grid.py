"""A grid over real sites, which may be slow, cut off or restarted."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedlens.deploy.flower.link import UNDELIVERED, Link, link_errors
from fedlens.deploy.processes import Pace
from fedlens.deploy.site.own_models import TrainAlone
from fedlens.deploy.wire import parcel, study_header, unwrapped, wrapped
from fedlens.errors import FederationError, listed
from fedlens.federation.channel import RESTARTED, with_scalars
from fedlens.federation.local import ExchangeOnly
from fedlens.params import Params
from fedlens.progress import log

_MOST_TRIES = 5


@dataclass
class _Request:
    content: RecordDict
    kind: str
    sent: Message | None = None
    connection: str | None = None
    """The site's, when it was sent."""
    deadline: float = 0
    tries: int = 0


class RetryingGrid(ExchangeOnly):
    """A site that is given up on gets no reply. The channel decides whether to go on without it."""

    def __init__(self, link: Link, grid: Grid, params: Params, sites: Sequence[str]) -> None:
        self._link, self._grid, self._params = link, grid, params
        self.header = study_header(params)
        known = link.sites()
        self.names = {known[name].node: name for name in sites}
        self._offline_since: dict[int, float] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self.names)

    def wait_for_all(self) -> None:
        pace = Pace()
        while absent := self.names.keys() - self._connections().keys():
            if any(map(self._is_gone, absent)):
                raise FederationError(
                    f"{listed(sorted(self.names[node] for node in absent))} did not come online. "
                    "Run fedlens site start there, or name the others with --sites."
                )
            pace.wait()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        requests, arrays, parcelled = {}, None, None
        for message in messages:
            if message.content["arrays"] is not arrays:  # A task's sites share them.
                parcelled = parcel(arrays := message.content.array_records["arrays"])
            content = wrapped(with_scalars(message.content, self.header), parcelled)
            requests[message.metadata.dst_node_id] = _Request(
                content, message.metadata.message_type
            )
        pace = Pace()
        with link_errors():
            while requests:
                connections = self._connections()
                ended = self._collect(requests)
                for node, request in requests.items():
                    if node not in ended and not self._send_if_due(
                        node, request, connections, ended
                    ):
                        ended[node] = None
                for node, reply in ended.items():
                    del requests[node]
                    if reply:
                        yield reply
                if requests:
                    pace.wait()

    def _collect(self, requests: dict[int, _Request]) -> dict[int, Message | None]:
        nodes = {
            request.sent.metadata.message_id: node
            for node, request in requests.items()
            if request.sent and request.connection
        }
        replies: dict[int, Message | None] = {}
        for reply in self._grid.pull_messages(list(nodes)) if nodes else ():
            node = nodes[reply.metadata.reply_to_message_id]
            if reply.has_error() and reply.error.code in UNDELIVERED:
                requests[node].connection = None
                continue
            if reply.has_content():
                reply.content = unwrapped(reply.content)
            replies[node] = reply
        return replies

    def _send_if_due(
        self,
        node: int,
        request: _Request,
        connections: dict[int, str],
        ended: dict[int, Message | None],
    ) -> bool:
        """Send it, or send it again, where that is due. False if no reply will come."""
        name, settings = self.names[node], self._params.deployment
        if node not in connections:
            return not self._is_gone(node)
        if request.sent and request.connection and time.monotonic() > request.deadline:
            log.warning(f"{name} has not answered within deployment.timeout.")
            return False
        if request.connection == connections[node]:
            return True
        if request.sent and "attempt" in request.content["scalars"]:
            # A phase of a secure sum cannot be repeated.
            ended[node] = Message(Error(0, RESTARTED), reply_to=request.sent)
            return True
        if request.tries == _MOST_TRIES:
            log.warning(f"{name} has lost the same message {_MOST_TRIES} times.")
            return False
        whole_run = request.kind == TrainAlone.message_type
        seconds = settings.timeout * (self._params.train.last_round if whole_run else 1)
        request.sent = Message(request.content, node, request.kind, ttl=seconds + 10)
        self._grid.push_messages([request.sent])
        request.connection, request.deadline = connections[node], time.monotonic() + seconds
        request.tries += 1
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
