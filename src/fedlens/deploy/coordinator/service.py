"""The coordinator's service: a SuperLink on loopback, and nginx before it."""

import os
import secrets
import shutil
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from fedlens.deploy import keys
from fedlens.deploy.coordinator.folder import AUTHORITY, CERTIFICATE, KEY, CoordinatorFolder
from fedlens.deploy.coordinator.study import Study
from fedlens.deploy.invitation import Address
from fedlens.deploy.processes import (
    LOOPBACK,
    SUPERLINK_SECRET,
    alone_with,
    environment,
    free_port,
    is_held,
    running,
    superlink_command,
)
from fedlens.errors import FederationError
from fedlens.federation.secure.keys import public_key
from fedlens.progress import log
from fedlens.storage.files import writing

# No route that registers a node, and none that hands out an app.
ROUTES = (
    "activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages",
    "pull-object", "push-object", "confirm-message-received",
)  # fmt: skip
_CONFIG = "nginx.conf"
_TEMPLATE = """\
# Written anew by each `fedlens coordinator start`.
daemon off;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
    {temporary}
    upstream superlink {{ server {upstream}; keepalive 16; keepalive_timeout 2s; }}
    server {{
        listen {listen} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {key};
        ssl_protocols TLSv1.2 TLSv1.3;
        client_max_body_size 64m;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_request_buffering off;
        proxy_buffering off;
        location / {{ return 404; }}
        {routes}
    }}
}}
"""


def find_nginx() -> str:
    places = os.pathsep.join([environment({})["PATH"], "/usr/sbin"])
    if program := shutil.which("nginx", path=places):
        return program
    raise FederationError(
        "The coordinator needs nginx, to keep its control API from the network. Install it: apt "
        "install nginx-light, or conda install -c conda-forge nginx."
    )


def configure_nginx(folder: Path, listen: Address, superlink_port: int) -> list[str]:
    """Return the command that runs it.

    Paths are relative, so that no folder's name needs quoting.
    """
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    config = _TEMPLATE.format(
        temporary="\n    ".join(f"{kind}_temp_path nginx-temp;" for kind in kinds),
        upstream=f"{LOOPBACK}:{superlink_port}",
        listen=listen,
        certificate=CERTIFICATE,
        key=KEY,
        routes="\n        ".join(
            f"location = /v1/fleet/{route} {{ proxy_pass https://superlink/v1/fleet/{route}; }}"
            for route in ROUTES
        ),
    )
    with writing(folder):
        (folder / _CONFIG).write_text(config)
    return [find_nginx(), "-e", "stderr", "-p", str(folder), "-c", _CONFIG]


_OWN_ADDRESS = {"0.0.0.0": LOOPBACK, "::": "::1"}


def serve(folder: CoordinatorFolder) -> None:
    """Serve until stopped.

    Until it is stopped. The SuperLink keeps nothing on disk: a run has its own checkpoints.
    """
    busy = "This coordinator is up already. See fedlens coordinator status, or stop it first."
    with alone_with(folder.lock("service"), busy):
        folder.note("service", {"pid": os.getpid()})
        listen, port = folder.listen, free_port()
        nginx = configure_nginx(folder.path, listen, port)
        _require_free(listen)
        variables = {"FLWR_HOME": str(folder.path / "flower"), "FLWR_LOG_LEVEL": "ERROR"}
        variables[SUPERLINK_SECRET] = secret = secrets.token_hex()
        with running(_superlink(folder, port), folder.path / "superlink.log", variables) as flower:
            flower.wait_for(LOOPBACK, port)
            folder.note("service", {"pid": os.getpid(), "port": port, "secret": secret})
            link = folder.link()
            for name, key in folder.sites.items():  # Before any of them can ask.
                link.register(name, public_key(key))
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
    """Return whether it was up."""
    if not (noted := folder.noted("service")):
        return False
    os.kill(noted["pid"], signal.SIGTERM)
    while is_held(folder.lock("service")):
        time.sleep(0.1)
    return True


def status(folder: CoordinatorFolder) -> Iterator[str]:
    present = folder.link().sites() if (serving := folder.is_serving) else {}
    if address := folder.invitation.address:
        yield f"Up, at {address}" if serving else "Down"
    for name, key in folder.sites.items():
        since = present[name].since if name in present else None
        state = f"online since {since[:19].replace('T', ' ')} UTC" if since else "offline"
        yield f"  {name}: {state if address else 'added'} (key {keys.fingerprint(key)})"
    if not folder.sites:
        yield "  No site is added yet."
    if run := folder.noted("run"):
        yield f"A run is at: {run['stage']}"
    for study in Study.all(folder):
        if study.due:
            yield from study.status()
