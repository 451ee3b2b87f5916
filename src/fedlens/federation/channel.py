"""`sum` and `ask` over a Flower grid."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedlens.errors import FederationError, listed
from fedlens.federation.quantization import dequantize
from fedlens.federation.records import pack, size_of, unpack, with_scalars
from fedlens.federation.tasks import site_task
from fedlens.models.checkpoint import all_finite
from fedlens.strategies.protocol import Member, Reply, Report, Task, Total

_SILENT = "no reply"
RESTARTED = "it restarted, or its link was cut"


@dataclass
class Traffic:
    """Payload bytes, without the transport's framing."""

    down: int = 0
    up: int = 0


@dataclass(frozen=True)
class Channel:
    grid: Grid
    nodes: Mapping[int, Member]
    traffic: Traffic
    notes: list[str]
    """Of sites that a sum went on without."""
    max_missing: int | None
    """How many sites may stay silent, where `deployment.min_sites` says so."""

    @classmethod
    def connect(cls, grid: Grid, agreed: Report, min_sites: int | None = None) -> "Channel":
        """Meet the sites, and refuse any whose description differs from `agreed`."""
        traffic = Traffic()
        reports = ask_each_node(grid, Task("describe"), traffic)
        for report in reports.values():
            if differing := [key for key, value in agreed.items() if report.get(key) != value]:
                raise FederationError(
                    f"Site '{report['name']}' differs from the coordinator in its "
                    f"{listed(differing)}. Give both the same params, weights and fedlens."
                )
        # Sites that train come first, so that those that only validate change no seed.
        order = sorted(reports, key=lambda n: (not reports[n]["train"], str(reports[n]["name"])))
        members = {}
        for position, node in enumerate(order):
            report = reports[node]
            counts = int(report["train"]), int(report["val"])
            members[node] = Member(str(report["name"]), position, *counts)
        return cls(grid, members, traffic, [], min_sites and max(len(members) - min_sites, 0))

    @property
    def members(self) -> list[Member]:
        return list(self.nodes.values())

    def where(self, condition: Callable[[Member], object]) -> Self:
        return replace(self, nodes={n: m for n, m in self.nodes.items() if condition(m)})

    def ask(self, task: Task) -> dict[str, Reply]:
        return dict(self._replies(task))

    def sum(self, task: Task) -> Total:
        total = Total({key: np.zeros(shape) for key, shape in task.expects.items()}, {})
        for name, reply in self._replies(task):
            for key, array in reply.arrays.items():
                total.arrays[key] += array
            total.reports[name] = reply.report
        return total

    def answers(
        self, task: Task, own: Callable[[Member], Report], lost: dict[str, str]
    ) -> Iterator[tuple[Member, Reply]]:
        """In site order, holding only those that arrive early. `lost` gets the rest, and why."""
        for member, message in self._in_order(self._messages(task, own)):
            if message is None:
                lost[member.name] = _SILENT
            elif message.has_error():
                lost[member.name] = message.error.reason or "an error"
            else:
                yield member, self._open(message, member.name, task)

    def _replies(self, task: Task) -> Iterator[tuple[str, Reply]]:
        lost: dict[str, str] = {}
        for member, reply in self.answers(task, lambda _: {}, lost):
            yield member.name, reply
        for name, why in lost.items():
            if why != _SILENT:
                raise FederationError(f"Site '{name}' failed at '{task.name}': {why}")
        if len(lost) > min(self.max_missing or 0, max(len(self.nodes) - 1, 0)):
            raise FederationError(
                f"No reply to '{task.name}' came from {listed([*lost])}. Check the site, and "
                "run again."
            )
        self.notes.extend(
            f"Site '{name}' did not answer {task}, and is left out of it." for name in lost
        )

    def _in_order(self, messages: Iterator[Message]) -> Iterator[tuple[Member, Message | None]]:
        waiting = list(self.nodes)[::-1]
        early: dict[int, Message] = {}
        for message in self.grid.send_and_receive(messages):
            early[message.metadata.src_node_id] = message
            while waiting and waiting[-1] in early:
                yield self.nodes[waiting[-1]], early.pop(waiting.pop())
        for node in reversed(waiting):
            yield self.nodes[node], early.pop(node, None)

    def _messages(self, task: Task, own: Callable[[Member], Report]) -> Iterator[Message]:
        message_type, shared = site_task(task.name).message_type, pack(task.arrays, task.config)
        for node, member in self.nodes.items():
            content = with_scalars(shared, {"position": member.position, **own(member)})
            self.traffic.down += size_of(content)
            yield Message(content, dst_node_id=node, message_type=message_type)

    def _open(self, message: Message, name: str, task: Task) -> Reply:
        self.traffic.up += size_of(message.content)
        arrays, report = unpack(message.content)
        reply = Reply(dequantize(arrays, task.expects), report)
        if {key: array.shape for key, array in reply.arrays.items()} != dict(task.expects):
            raise FederationError(
                f"Site '{name}' answered '{task.name}' with arrays of the wrong names or shapes. "
                "Give it the same params and fedlens as the coordinator."
            )
        if not all_finite(reply.arrays):
            raise FederationError(f"Site '{name}' sent NaN or infinity. Lower train.lr.")
        return reply


def ask_each_node(grid: Grid, task: Task, traffic: Traffic) -> dict[int, Report]:
    """Before the sites have said who they are. Real ones have the names that they were added by."""
    names: Mapping[int, str] = getattr(grid, "names", {})
    nodes = {n: Member(names.get(n, f"node {n}"), 0, 0, 0) for n in grid.get_node_ids()}
    replies = Channel(grid, nodes, traffic, [], None).ask(task)
    return {node: replies[member.name].report for node, member in nodes.items()}
