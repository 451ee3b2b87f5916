"""nginx in front of the SuperLink, which passes on only the routes that a site needs."""

import os
import shutil
from pathlib import Path

from fedlens.deploy.coordinator.folder import CERTIFICATE, KEY
from fedlens.deploy.invitation import Address
from fedlens.deploy.processes import LOOPBACK, environment
from fedlens.errors import FederationError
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


def configure(folder: Path, listen: Address, superlink_port: int) -> list[str]:
    """The command that runs it. Paths are relative, so that no folder's name needs quoting."""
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
