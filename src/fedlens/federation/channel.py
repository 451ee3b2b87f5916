"""Sites that are reached over a Flower grid."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedlens import __version__
from fedlens.errors import FederationError, listed
from fedlens.federation.grid import TICKET, SiteGrid
from fedlens.federation.quantization import dequantize
from fedlens.federation.secure.keys import simulated_public_key
from fedlens.federation.sites import Holdings, Member, Sites, Traffic, shapes_of
from fedlens.federation.statistic import (
    STATISTICS,
    Cost,
    Reads,
    Reply,
    Report,
    Size,
    Statistic,
    Task,
    digest_of,
)
from fedlens.models.checkpoint import Arrays, all_finite
from fedlens.params import Params

if TYPE_CHECKING:
    from fedlens.federation.site import Site

SILENT = "no reply"


class Describe(Statistic):
    """Real sites say this in their survey."""

    name = "describe"
    reads, size, cost, summed = Reads.MANIFEST, Size.FEW, Cost.OUTSIDE, False
    reveals = "In a simulation: its name, its sizes and classes, and a digest of its frozen weights"

    def compute(self, site: "Site") -> Reply:
        counts = {"train": len(site.train), "val": len(site.val)}
        agreed = agreement(site.classes, site.engine.frozen_digest)
        own = {"holdings": json.dumps(site.holdings), "key": simulated_public_key(site.name)}
        return Reply(report={"name": site.name, **counts, **agreed, **own})


def agreement(classes: Sequence[str], frozen_digest: str) -> Report:
    """Return what the coordinator and every site must have in common."""
    return {"classes": json.dumps(classes), "weights": frozen_digest, "version": __version__}


class Sending(NamedTuple):
    """A request as it goes out, and the nodes that it goes to."""

    task: Task
    nodes: Mapping[int, Member]


@dataclass(frozen=True)
class Channel(Sites):
    grid: SiteGrid
    nodes: Mapping[int, Member]
    max_missing: int | None = None
    """How many sites may stay silent, where `deployment.min_sites` says so."""
    traffic: Traffic = field(default_factory=Traffic)
    notes: list[str] = field(default_factory=list)
    announced: dict[str, Sending] = field(default_factory=dict)

    @property
    def members(self) -> list[Member]:
        return list(self.nodes.values())

    def where(self, condition: Callable[[Member], object]) -> Self:
        return replace(self, nodes={n: m for n, m in self.nodes.items() if condition(m)})

    def expect(self, request: Statistic) -> None:
        if not self.grid.bundles or (ticket := self._ticket(request)) in self.announced:
            return
        task, nodes = self._addressed(request, self._present())
        sending = Sending(replace(task, config=task.config | {TICKET: ticket}), nodes)
        self.announced[ticket] = sending
        self.grid.expect(self._messages(sending))

    def replies(self, request: Statistic) -> Iterator[tuple[str, Reply]]:
        sending, lost = self._sending(request), dict[str, str]()
        yield from self._answers(sending, lost)
        task = sending.task
        require_no_failure(task, lost)
        if len(lost) > min(self.max_missing or 0, max(len(sending.nodes) - 1, 0)):
            raise FederationError(
                f"No reply to '{task.name}' came from {listed([*lost])}. Check the site, and "
                "run again."
            )
        self._note_lost(task, lost)

    def _note_lost(self, task: Task, lost: Iterable[str]) -> None:
        self.notes.extend(
            f"Site '{name}' did not answer {task}, and is left out of it." for name in lost
        )

    def _ticket(self, request: Statistic) -> str:
        return digest_of({}, [request.task().digest, [member.name for member in self.members]])

    def _present(self) -> dict[int, Member]:
        return {node: one for node, one in self.nodes.items() if node not in self.grid.left_out}

    def _sending(self, request: Statistic) -> Sending:
        known = self.announced.get(self._ticket(request)) if self.announced else None
        return known or self._addressed(request, self._present())

    def _addressed(self, request: Statistic, nodes: Mapping[int, Member]) -> Sending:
        return Sending(request.task(), nodes)

    def _answers(self, sending: Sending, lost: dict[str, str]) -> Iterator[tuple[str, Reply]]:
        """Yield the replies in site order. `lost` gets the other sites, and why."""
        for member, message in self._in_order(sending):
            if message is None:
                lost[member.name] = SILENT
            elif message.has_error():
                lost[member.name] = message.error.reason or "an error"
            else:
                yield member.name, self._open(message, member.name, sending.task)

    def _in_order(self, sending: Sending) -> Iterator[tuple[Member, Message | None]]:
        def counted(message: Message) -> Message:
            self.traffic.down += size_of(message.content)
            return message

        nodes, early = sending.nodes, dict[int, Message]()
        waiting = list(nodes)[::-1]
        for message in self.grid.send_and_receive(map(counted, self._messages(sending))):
            early[message.metadata.src_node_id] = message
            while waiting and waiting[-1] in early:
                yield nodes[waiting[-1]], early.pop(waiting.pop())
        for node in reversed(waiting):
            yield nodes[node], early.pop(node, None)

    def _messages(self, sending: Sending) -> Iterator[Message]:
        task, nodes = sending
        message_type, shared = STATISTICS[task.name].message_type, pack(task.arrays, task.config)
        for node, member in nodes.items():
            content = with_scalars(shared, {"position": member.position})
            yield Message(content, dst_node_id=node, message_type=message_type)

    def _open(self, message: Message, name: str, task: Task) -> Reply:
        self.traffic.up += size_of(message.content)
        arrays, report = unpack(message.content)
        reply = Reply(dequantize(arrays, task.expects or {}), report)
        if task.expects is not None and shapes_of(reply.arrays) != task.expects:
            raise FederationError(
                f"Site '{name}' answered '{task.name}' with arrays of the wrong names or shapes. "
                "Give it the same params and fedlens as the coordinator."
            )
        if not all_finite(reply.arrays):
            raise FederationError(f"Site '{name}' sent NaN or infinity. Lower train.lr.")
        return reply


def require_no_failure(task: Task, lost: Mapping[str, str]) -> None:
    for name, why in lost.items():
        if why != SILENT:
            raise FederationError(f"Site '{name}' failed at '{task.name}': {why}")


def ask_each_node(grid: SiteGrid, request: Statistic, traffic: Traffic) -> dict[int, Report]:
    """Ask sites that have not yet said who they are."""
    nodes = {n: Member(grid.names.get(n, f"node {n}"), 0, 0, 0) for n in grid.get_node_ids()}
    replies = Channel(grid, nodes, traffic=traffic).ask(request)
    return {n: replies[one.name].report for n, one in nodes.items() if one.name in replies}


def described(grid: SiteGrid, agreed: Report) -> dict[int, Member]:
    """Meet simulated sites, and refuse any whose description differs from `agreed`."""
    members = {}
    for node, report in ask_each_node(grid, Describe(), Traffic()).items():
        if differing := [key for key, value in agreed.items() if report.get(key) != value]:
            raise FederationError(
                f"Site '{report['name']}' differs from the coordinator in its "
                f"{listed(differing)}. Give both the same params, weights and fedlens."
            )
        classes, has_masks, has_a_head = json.loads(str(report["holdings"]))
        name, sizes = str(report["name"]), (int(report["train"]), int(report["val"]))
        holdings = Holdings(tuple(classes), has_masks, has_a_head)
        members[node] = Member(name, 0, *sizes, holdings, str(report["key"]))
    return members


def connect(grid: SiteGrid, params: Params, members: Mapping[int, Member]) -> Channel:
    """Give each site its place, and use secure aggregation if the params ask for it."""
    # Sites that train come first, so that those that only validate change no seed.
    order = sorted(members, key=lambda node: (not members[node].train_images, members[node].name))
    nodes = {node: replace(members[node], position=place) for place, node in enumerate(order)}
    wanted = params.deployment.min_sites
    max_missing = wanted and max(len(nodes) - wanted, 0)
    if not params.sums_securely:
        return Channel(grid, nodes, max_missing)
    from fedlens.federation.secure.channel import SecureChannel

    return SecureChannel(grid, nodes, max_missing, privacy=params.privacy)


def pack(arrays: Arrays, scalars: Report) -> RecordDict:
    record = ArrayRecord({key: Array(array) for key, array in arrays.items()})
    return RecordDict({"arrays": record, "scalars": ConfigRecord(dict(scalars))})


def with_scalars(content: RecordDict, more: Report) -> RecordDict:
    """Return a copy that shares the arrays, so that a model is serialised once for all sites."""
    scalars = ConfigRecord({**content.config_records["scalars"], **more})
    return RecordDict({"arrays": content["arrays"], "scalars": scalars})


def unpack(content: RecordDict) -> tuple[Arrays, Report]:
    arrays = {key: array.numpy() for key, array in content.array_records["arrays"].items()}
    return arrays, cast(Report, dict(content.config_records["scalars"]))


def size_of(content: RecordDict) -> int:
    arrays, scalars = content.array_records["arrays"], content.config_records["scalars"]
    return arrays.count_bytes() + scalars.count_bytes()
