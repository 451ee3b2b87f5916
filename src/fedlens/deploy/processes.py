"""Programs that end with the command that started them, and waiting for things."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fedlens.errors import FederationError

LOOPBACK = "127.0.0.1"
SUPERLINK_SECRET = "FEDLENS_SUPERLINK_SECRET"


@dataclass(frozen=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise FederationError(f"{self.name} has ended: {last} See {self.log}, and start again.")

    def wait_for(self, host: str, port: int) -> None:
        while not is_open(host, port):
            self.require_alive()
            time.sleep(0.1)


@contextmanager
def running(
    command: Sequence[object], log: Path, variables: Mapping[str, str] | None = None
) -> Iterator[Program]:
    words = list(map(str, command))
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("end_with_parent.py"), *words],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment(variables or {}),
            start_new_session=True,
        )
    try:
        yield Program(log.stem, process, log)
    finally:
        process.communicate()


def superlink_command(port: int, open_routes: str) -> list[object]:
    """Return how to start a SuperLink whose other routes need the secret in its environment."""
    program = (sys.executable, "-P", "-m", "fedlens.deploy.flower.superlink", open_routes)
    return [
        *program,
        "--host",
        LOOPBACK,
        "--port",
        port,
        "--disable-runtime-dependency-installation",
    ]


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Flower's programs find each other on PATH, and this Python's may not be on it."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, **variables}


def keep_loopback_direct() -> None:
    """Exempt loopback from any proxy, which would otherwise be asked for our own SuperLink."""
    known = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if LOOPBACK not in known.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{known},{LOOPBACK}".strip(",")))


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def is_open(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def end_cleanly_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


@contextmanager
def alone_with(lock_file: Path, otherwise: str) -> Iterator[None]:
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0.5)  # `is_held` takes it for a moment.
    except Timeout:
        raise FederationError(otherwise) from None
    try:
        yield
    finally:
        lock.release()


def is_held(lock_file: Path) -> bool:
    try:
        with FileLock(lock_file).acquire(blocking=False):
            return False
    except Timeout:
        return True


class Pace:
    """Polls quickly just after something has happened, and ever more slowly after that."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    def wait(self) -> None:
        time.sleep(min(0.04 + (time.monotonic() - self._since) / 10, 2.0))
