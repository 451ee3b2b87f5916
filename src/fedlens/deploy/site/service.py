"""A site's service: dial the coordinator, answer its messages, and dial again when cut off."""

import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from fedlens.deploy.flower.node import LINK_ERRORS, Node
from fedlens.deploy.processes import Pace, alone_with, is_held
from fedlens.deploy.site.folder import (
    BUSY,
    FORMAT_VERSION,
    LOCK,
    PUBLIC_KEY,
    SiteFolder,
)
from fedlens.errors import FederationError, first_line
from fedlens.progress import log
from fedlens.storage.files import read_entry, write_document, writing

_NODE = "node.json"
_LONGEST_WAIT = 15


def serve(home: SiteFolder) -> None:
    """Serve until stopped, or until the coordinator turns out not to be ours or not to know us."""
    if home.invitation.address is None:
        raise FederationError("This site's coordinator works by files. Use fedlens site answer.")
    with alone_with(home.path / LOCK, BUSY):
        from fedlens.deploy.site.message_handler import MessageHandler

        handler, wait = MessageHandler(home), 0.0
        while True:
            try:
                with _joined(home) as node:
                    log.info(f"Connected to {home.invitation.address}")
                    pace, wait = Pace(), 0.0
                    while True:
                        if message := node.receive():
                            node.send(handler.answer(message))
                            pace = Pace()
                        pace.wait()
            except LINK_ERRORS as error:
                if not wait:
                    log.warning(f"{_unreachable(home, error)} Trying again until there is.")
                time.sleep(wait := min(max(wait * 1.3, 0.5), _LONGEST_WAIT))


def try_connection(home: SiteFolder) -> str:
    if home.invitation.address is None:
        return "The coordinator works by files, so there is no connection to try."
    if is_held(home.path / LOCK):
        return "The site is up, so its connection was not tried a second time."
    try:
        with alone_with(home.path / LOCK, BUSY), _joined(home):
            return f"The coordinator at {home.invitation.address} accepts this site's key."
    except LINK_ERRORS as error:
        raise FederationError(
            f"{_unreachable(home, error)} Check that it is up, and any firewall or HTTPS_PROXY."
        ) from error


@contextmanager
def _joined(home: SiteFolder) -> Iterator[Node]:
    node = Node(home.invitation, home.key)
    file, joined = home.path / _NODE, False
    try:
        if file.exists():  # After a crash or a cut, the SuperLink still counts us as online.
            node.leave(read_entry(file, FORMAT_VERSION, "node", int))
        with node.online() as node_id:
            joined = True
            with writing(home.path):
                write_document(file, FORMAT_VERSION, {"node": node_id})
            yield node
    except httpx.HTTPError as error:
        if not joined and (reason := _refusal(home, error)):
            raise FederationError(reason) from error
        raise


def _refusal(home: SiteFolder, error: httpx.HTTPError) -> str | None:
    """Return why trying again would not help."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return (
            f"The server at {home.invitation.address} is not the one of this site's invitation: "
            "its certificate fails the check. Ask the coordinator for its present invitation.json, "
            "or exempt the address from any proxy that inspects TLS."
        )
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
    if status == httpx.codes.UNAUTHORIZED:
        return "The coordinator rejects this site's signature. Set both clocks right, to 5 seconds."
    if status == httpx.codes.PRECONDITION_FAILED:
        return (
            "The coordinator does not know this site's key, or another process is using it. Send "
            f"it {home.path / PUBLIC_KEY} for fedlens coordinator add, and start again."
        )
    return None


def _unreachable(home: SiteFolder, error: Exception) -> str:
    return f"No link to the coordinator at {home.invitation.address} ({first_line(error)})."
