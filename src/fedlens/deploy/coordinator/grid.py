"""A grid of real sites, to which tasks travel together so that each replies a few times only."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Message

from fedlens.deploy.wire import ERROR, Part, study_header
from fedlens.federation.grid import TICKET, SiteGrid
from fedlens.params import Params

Requests = Mapping[int, list[Message]]
"""By node, in the order in which it is to answer them."""


class DeployedGrid(SiteGrid):
    bundles = True
    replays = False
    """Whether each command goes through the study from its start, with the stored replies."""

    def __init__(
        self, nodes: Mapping[str, int], keys: Mapping[str, str], params: Params, study: str
    ) -> None:
        """Take the sites' nodes and public keys by their names, and the study's id."""
        self.names, self.keys = {node: name for name, node in nodes.items()}, keys
        peers = json.dumps({name: keys[name] for name in nodes})
        self.header = study_header(params) | {"study": study, "peers": peers}
        self._waiting: dict[int, list[Message]] = {}
        self._answered: dict[tuple[int, object], Part | None] = {}

    @abstractmethod
    def exchange(self, requests: Requests) -> Iterator[tuple[int, list[Part]]]:
        """Yield each site's replies, which end at its first error. A silent site has none."""

    def get_node_ids(self) -> Iterable[int]:
        return list(self.names)

    def expect(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._waiting.setdefault(message.metadata.dst_node_id, []).append(message)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        messages = list(messages)
        announced = {key: one for one in messages if (key := _key(one))}
        self.expect(one for one in messages if not _key(one))
        if len(announced) < len(messages) or announced.keys() - self._answered.keys():
            yield from self._send_waiting()
        for key, message in announced.items():
            if reply := self._answered[key]:
                yield reply.in_reply_to(message)

    def _send_waiting(self) -> Iterator[Message]:
        """Keep the replies to what was announced, and yield the others."""
        requests, self._waiting = self._waiting, {}
        keys = (_key(message) for messages in requests.values() for message in messages)
        self._answered |= dict.fromkeys(filter(None, keys))
        for node, replies in self.exchange(requests):
            for place, message in enumerate(requests[node]):
                if place < len(replies) or replies[-1].kind == ERROR:
                    reply = replies[min(place, len(replies) - 1)]
                else:
                    reply = Part.error("It has answered fewer tasks than it was sent.")
                if key := _key(message):
                    self._answered[key] = reply
                else:
                    yield reply.in_reply_to(message)


def _key(message: Message) -> tuple[int, object] | None:
    ticket = message.content["scalars"].get(TICKET)
    return (message.metadata.dst_node_id, ticket) if ticket else None
