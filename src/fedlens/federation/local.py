"""The in-process runtime: a ServerApp and a ClientApp, with no network and no other process."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

# Not public, but a Message cannot be built without it. So Flower's minor version is pinned.
from flwr.supercore.task_identity import TaskIdentity

from fedlens.errors import FederationError
from fedlens.federation.channel import pack, unpack
from fedlens.federation.grid import SiteGrid
from fedlens.federation.statistic import Handlers, Reply, Report, name_in
from fedlens.models.checkpoint import Arrays

PARTITION = "partition-id"
_RUN_ID, _SERVER_NODE, _FIRST_CLIENT_NODE = 1, 1, 100


class LocalGrid(SiteGrid):
    """Runs each site only when its reply is wanted, so one reply is in memory at a time."""

    def __init__(self, client_app: ClientApp, nodes: int) -> None:
        self._app = client_app
        self._nodes = range(_FIRST_CLIENT_NODE, _FIRST_CLIENT_NODE + nodes)

    def get_node_ids(self) -> Iterable[int]:
        return self._nodes

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        for message in messages:
            node = message.metadata.dst_node_id
            yield self._app(message, _context(node, {PARTITION: self._nodes.index(node)}))


def take_the_servers_part() -> None:
    """Let this process build a server's messages without a SuperLink."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, _RUN_ID, _SERVER_NODE


def run_in_process(main: Callable[[SiteGrid], object], grid: SiteGrid) -> None:
    """Run a function as the ServerApp of this grid."""
    take_the_servers_part()
    app = ServerApp()

    @app.main()
    def run(_: Grid, context: Context) -> None:
        main(grid)

    app(grid, _context(_SERVER_NODE, {}))


def _context(node: int, config: dict[str, Any]) -> Context:
    return Context(_RUN_ID, node, node_config=config, state=RecordDict(), run_config={})


class SiteApp(ClientApp):
    """A ClientApp that passes each message to the site's handler for that statistic."""

    def __init__(self, handlers_of: Callable[[Context], Handlers]) -> None:
        super().__init__()
        self._handlers_of = handlers_of

    def __call__(self, message: Message, context: Context) -> Message:
        name = name_in(message.metadata.message_type)
        reply = answer(self._handlers_of(context), name, *unpack(message.content))
        return Message(pack(reply.arrays, reply.report), reply_to=message)


def answer(handlers: Handlers, name: str, arrays: Arrays, config: Report) -> Reply:
    if name not in handlers:
        raise FederationError(
            f"These params do not call for '{name}', so no site answers it. A method of your own "
            "must list it in its `statistics`."
        )
    return handlers[name](arrays, config)
