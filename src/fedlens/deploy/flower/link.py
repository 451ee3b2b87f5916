"""The coordinator's own SuperLink, over loopback: its nodes, and a grid for one run."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import ErrorCode, Status, SubStatus
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.serverapp import Grid
from flwr.supercore.constant import NodeStatus, TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.retry import RetryInvoker, exponential
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from fedlens.deploy.flower.project import app_project
from fedlens.deploy.processes import LOOPBACK, keep_loopback_direct
from fedlens.errors import FederationError

UNDELIVERED = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)
_HEARTBEAT = 10


class Presence(NamedTuple):
    node: int
    since: str | None
    """When it last connected; None while it is offline."""


@contextmanager
def link_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise FederationError(
            "The coordinator's service has stopped, or does not answer. Bring it back with "
            "fedlens coordinator start, and run the same command."
        ) from error


class Link:
    def __init__(self, port: int, secret: str, authority: bytes) -> None:
        keep_loopback_direct()
        self._where = (f"{LOOPBACK}:{port}/{secret}", False, authority)
        self._control = ControlHttpClient.from_server_address(
            *self._where, [], retry_invoker=_few_tries()
        )
        weakref.finalize(self, self._control.close)

    @link_errors()
    def register(self, name: str, key: ec.EllipticCurvePublicKey) -> None:
        request = control.RegisterNodeRequest(public_key=public_key_to_bytes(key), name=name)
        self._control.RegisterNode(request)

    @link_errors()
    def unregister(self, name: str) -> None:
        if registered := self.sites().get(name):
            self._control.UnregisterNode(control.UnregisterNodeRequest(node_id=registered.node))

    @link_errors()
    def sites(self) -> dict[str, Presence]:
        return {
            node.name: Presence(
                node.node_id, node.last_activated_at if node.status == NodeStatus.ONLINE else None
            )
            for node in self._control.ListNodes(control.ListNodesRequest()).nodes_info
            if node.status != NodeStatus.UNREGISTERED
        }

    @contextmanager
    def grid(self) -> Iterator[Grid]:
        """Open a grid for a new run.

        This process takes the place of Flower's ServerApp runner, so its output is live.
        """
        with link_errors():
            grid = HttpGrid(*self._where, token=self._new_run())
            grid._retry_invoker = _few_tries()
            client = grid._runtime_client
            given = client.PullTaskInput(runtime.PullTaskInputRequest())
        TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, given.run.run_id
        TaskIdentity.node_id = given.context.node_id
        grid.set_run(run_from_proto(given.run))
        ended, status = threading.Event(), SubStatus.FAILED

        def keep_beating() -> None:
            while not ended.wait(_HEARTBEAT):
                with suppress(httpx.HTTPError):
                    client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())

        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield grid
            status = SubStatus.COMPLETED
        finally:
            ended.set()
            with suppress(httpx.HTTPError):
                client.PushTaskOutput(runtime.PushTaskOutputRequest(sub_status=status))
            grid.close()

    def _new_run(self) -> str:
        """Start a run and return its token. One whose command was killed is stopped first."""
        for run_id, run in self._control.ListRuns(control.ListRunsRequest()).run_dict.items():
            if run.status.status != Status.FINISHED:
                self._control.StopRun(control.StopRunRequest(run_id=run_id))
        content = build_fab_from_files({"pyproject.toml": app_project({}).encode()})[0]
        self._control.StartRun(control.StartRunRequest(fab=Fab(content=content)))
        request = runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        with RuntimeHttpClient.from_server_address(*self._where, []) as client:
            return str(client.AcquireTask(request).token)


def _few_tries() -> RetryInvoker:
    return RetryInvoker(lambda: exponential(0.2), httpx.TransportError, max_tries=3, max_time=None)
