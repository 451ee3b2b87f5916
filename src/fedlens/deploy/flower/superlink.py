"""Flower's SuperLink, which answers on its own machine only to those who know a secret.

Its control API has no authentication, and any account can reach a port on loopback. So requests
must begin with the secret, as in `/<secret>/v1/control/...`, which Flower's clients take as part of
the address. Run this module with the routes that need no secret, then Flower's own arguments.
"""

import hmac
import os
import sys
from functools import partial
from typing import Any

import uvicorn
from flwr.superlink.cli import flower_superlink
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedlens.deploy.processes import SUPERLINK_SECRET


def guarded(app: ASGIApp, secret: str, open_routes: str) -> ASGIApp:
    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and not scope["path"].startswith(open_routes):
            first, _, rest = scope["path"][1:].partition("/")
            if not hmac.compare_digest(first.encode(), secret.encode()):
                await Response(status_code=403)(scope, receive, send)
                return
            scope.update(path=f"/{rest}", raw_path=f"/{rest}".encode())
        await app(scope, receive, send)

    return checked


def _run(open_routes: str, serve: Any, app: ASGIApp, **options: Any) -> None:
    serve(guarded(app, os.environ.pop(SUPERLINK_SECRET), open_routes), **options)


if __name__ == "__main__":
    uvicorn.run = partial(_run, sys.argv.pop(1), uvicorn.run)
    flower_superlink()
