"""Sites that are reached over a Flower grid."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedlens import __version__
from fedlens.errors import FederationError, listed
from fedlens.federation.quantization import dequantize
from fedlens.federation.sites import Member, Sites, Traffic, shapes_of
from fedlens.federation.statistic import (
    STATISTICS,
    Cost,
    Reads,
    Reply,
    Report,
    Size,
    Statistic,
    Task,
)
from fedlens.models.checkpoint import Arrays, all_finite
from fedlens.params import Params

if TYPE_CHECKING:
    from fedlens.federation.site import Site

_SILENT = "no reply"
RESTARTED = "it restarted, or its link was cut"


class Describe(Statistic):
    name = "describe"
    reads, size, cost, summed = Reads.MANIFEST, Size.FEW, Cost.OUTSIDE, False
    reveals = (
        "Its name, its training and validation sizes, the classes, its version and a digest of "
        "its frozen weights"
    )

    def compute(self, site: "Site") -> Reply:
        counts = {"train": len(site.train), "val": len(site.val)}
        agreed = agreement(site.classes, site.engine.frozen_digest)
        return Reply(report={"name": site.name, **counts, **agreed})


def agreement(classes: Sequence[str], frozen_digest: str) -> Report:
    """Return what the coordinator and every site must have in common."""
    return {"classes": json.dumps(classes), "weights": frozen_digest, "version": __version__}


@dataclass(frozen=True)
class Channel(Sites):
    grid: Grid
    nodes: Mapping[int, Member]
    traffic: Traffic
    notes: list[str]
    max_missing: int | None
    """How many sites may stay silent, where `deployment.min_sites` says so."""

    @classmethod
    def connect(cls, grid: Grid, agreed: Report, min_sites: int | None = None) -> "Channel":
        """Meet the sites, and refuse any whose description differs from `agreed`."""
        traffic = Traffic()
        reports = ask_each_node(grid, Describe(), traffic)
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

    def answers(
        self, task: Task, config_for: Callable[[Member], Report], lost: dict[str, str]
    ) -> Iterator[tuple[Member, Reply]]:
        """Yield the replies in site order. `lost` gets the other sites, and why."""
        for member, message in self._in_order(self._messages(task, config_for)):
            if message is None:
                lost[member.name] = _SILENT
            elif message.has_error():
                lost[member.name] = message.error.reason or "an error"
            else:
                yield member, self._open(message, member.name, task)

    def replies(self, request: Statistic) -> Iterator[tuple[str, Reply]]:
        task, lost = request.task(), dict[str, str]()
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

    def _messages(self, task: Task, config_for: Callable[[Member], Report]) -> Iterator[Message]:
        message_type, shared = STATISTICS[task.name].message_type, pack(task.arrays, task.config)
        for node, member in self.nodes.items():
            content = with_scalars(shared, {"position": member.position, **config_for(member)})
            self.traffic.down += size_of(content)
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


def ask_each_node(grid: Grid, request: Statistic, traffic: Traffic) -> dict[int, Report]:
    """Ask sites that have not yet said who they are."""
    names: Mapping[int, str] = getattr(grid, "names", {})
    nodes = {n: Member(names.get(n, f"node {n}"), 0, 0, 0) for n in grid.get_node_ids()}
    replies = Channel(grid, nodes, traffic, [], None).ask(request)
    return {node: replies[member.name].report for node, member in nodes.items()}


def connect(grid: Grid, params: Params, agreed: Report) -> Channel:
    """Meet the sites, under secure aggregation if the params ask for it."""
    channel = Channel.connect(grid, agreed, params.deployment.min_sites)
    if (secure := params.privacy.secure_aggregation) and params.sums_securely:
        from fedlens.federation.secure.channel import SecureChannel

        return SecureChannel.over(channel, secure)
    return channel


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
