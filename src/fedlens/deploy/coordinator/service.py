"""The coordinator's service: a SuperLink on loopback, and nginx before it."""

import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator

from fedlens.deploy import keys
from fedlens.deploy.coordinator import proxy
from fedlens.deploy.coordinator.folder import AUTHORITY, CERTIFICATE, KEY, CoordinatorFolder
from fedlens.deploy.invitation import Address
from fedlens.deploy.processes import (
    LOOPBACK,
    SUPERLINK_SECRET,
    alone_with,
    free_port,
    is_held,
    running,
    superlink_command,
)
from fedlens.errors import FederationError
from fedlens.progress import log

_OWN_ADDRESS = {"0.0.0.0": LOOPBACK, "::": "::1"}


def serve(folder: CoordinatorFolder) -> None:
    """Until it is stopped. The SuperLink keeps nothing on disk: a run has its own checkpoints."""
    busy = "This coordinator is up already. See fedlens coordinator status, or stop it first."
    with alone_with(folder.lock("service"), busy):
        folder.note("service", {"pid": os.getpid()})
        listen, port = folder.listen, free_port()
        nginx = proxy.configure(folder.path, listen, port)
        _require_free(listen)
        variables = {"FLWR_HOME": str(folder.path / "flower"), "FLWR_LOG_LEVEL": "ERROR"}
        variables[SUPERLINK_SECRET] = secret = secrets.token_hex()
        with running(_superlink(folder, port), folder.path / "superlink.log", variables) as flower:
            flower.wait_for(LOOPBACK, port)
            folder.note("service", {"pid": os.getpid(), "port": port, "secret": secret})
            link = folder.link()
            for name, key in folder.sites.items():  # Before any of them can ask.
                link.register(name, keys.public_key(key))
            with running(nginx, folder.path / "nginx.log") as front:
                front.wait_for(_OWN_ADDRESS.get(listen.host, listen.host), listen.port)
                log.info(f"Listening on {listen}, for sites that dial {folder.invitation.address}")
                online: set[str] = set()
                while True:
                    flower.require_alive()
                    front.require_alive()
                    before, online = online, {n for n, at in link.sites().items() if at.since}
                    for name in sorted(before ^ online):
                        log.info(f"{name} is {'online' if name in online else 'offline'}")
                    time.sleep(1)


def _superlink(folder: CoordinatorFolder, port: int) -> list[object]:
    return [
        *superlink_command(port, open_routes="/v1/fleet/"),
        *("--isolation", "process", "--enable-supernode-auth"),
        *("--ssl-ca-certfile", folder.path / AUTHORITY),
        *("--ssl-certfile", folder.path / CERTIFICATE, "--ssl-keyfile", folder.path / KEY),
    ]


def _require_free(listen: Address) -> None:
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        socket.create_server(listen, family=family).close()
    except OSError as error:
        raise FederationError(
            f"Cannot listen on {listen}: {os.strerror(error.errno or 0)}. Free the port, or change "
            "listen in coordinator.json. A port below 1024 needs special rights."
        ) from error


def stop(folder: CoordinatorFolder) -> bool:
    """Whether it was up."""
    if not (noted := folder.noted("service")):
        return False
    os.kill(noted["pid"], signal.SIGTERM)
    while is_held(folder.lock("service")):
        time.sleep(0.1)
    return True


def status(folder: CoordinatorFolder) -> Iterator[str]:
    present = folder.link().sites() if (serving := folder.is_serving) else {}
    yield f"Up, at {folder.invitation.address}" if serving else "Down"
    for name, key in folder.sites.items():
        since = present[name].since if name in present else None
        state = f"online since {since[:19].replace('T', ' ')} UTC" if since else "offline"
        yield f"  {name}: {state} (key {keys.fingerprint(key)})"
    if not folder.sites:
        yield "  No site is added yet."
    if run := folder.noted("run"):
        yield f"A run is at: {run['stage']}"
