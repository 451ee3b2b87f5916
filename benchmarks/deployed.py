"""Seconds and bytes of a deployed round with two sites, beside a Flower round that does nothing.

The last case needs about 9 GB of memory.
"""

import re
import socket
import statistics
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.deploy.flower.project import app_project
from fedlens.deploy.processes import LOOPBACK, environment, free_port, running

ROUNDS = 4
SITES = ("north", "south")
# So few and so small that the time is the deployment's, and not the training's.
LIGHT = (
    *("data.image.size=64", "data.split.val=0.3", "data.split.test=0", "train.local_epochs=1"),
    *(f"train.rounds={ROUNDS}", "evaluate.calibration.warm_up=never", "model.weights=random"),
)
HYBRID = ("model.second.backbone=vit_small_patch16_224", "model.freeze=none")
CASES = {
    "ResNet-18, the head": (),
    "The same, secure aggregation": ("privacy.secure_aggregation=true",),
    "ResNet-18, the last stage": ("model.freeze=most",),
    "The hybrid, all of it": HYBRID,
    "The hybrid, secure aggregation": (*HYBRID, "privacy.secure_aggregation=true"),
}
EMPTY_APP = f"""
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
import time

client = ClientApp()
server = ServerApp()
for register in (client.train(), client.evaluate()):
    register(lambda message, context: Message(RecordDict(), reply_to=message))

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {len(SITES)}:
        time.sleep(1)
    for number in range(1, {ROUNDS + 1}):
        began = time.perf_counter()
        for kind in ("train", "evaluate"):
            replies = grid.send_and_receive([Message(RecordDict(), node, kind) for node in nodes])
            assert not any(reply.has_error() for reply in replies)
        print(f"round {{number}}/{ROUNDS} {{time.perf_counter() - began:.1f}} s", flush=True)
"""


class Meter:
    """A TCP relay that counts what passes, both ways."""

    def __init__(self, target: int) -> None:
        self.bytes, self._lock = 0, threading.Lock()
        server = socket.create_server((LOOPBACK, 0))
        self.address = f"{LOOPBACK}:{server.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(server, target), daemon=True).start()

    def _accept(self, server: socket.socket, target: int) -> None:
        while near := server.accept()[0]:
            with suppress(OSError):
                far = socket.create_connection((LOOPBACK, target))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                with self._lock:
                    self.bytes += len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def per_round(command: Sequence[str], meter: Meter, variables: dict[str, str]) -> dict[str, float]:
    """Without the first round, which fills caches."""
    seconds, counted, lines = [], [], []
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment(variables),
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if found := re.search(r"round \d/\d.* ([\d.]+) s$", line):
                seconds.append(float(found[1]))
                counted.append(meter.bytes)
    if process.returncode or len(seconds) != ROUNDS:
        raise SystemExit("".join(lines))
    megabytes = (counted[-1] - counted[0]) / (ROUNDS - 1) / 1e6
    return {"seconds": statistics.median(seconds[1:]), "MB on the wire": round(megabytes, 3)}


def empty_flower(stack: ExitStack) -> dict[str, float]:
    (app := Path("empty").absolute()).mkdir()
    (app / "empty.py").write_text(EMPTY_APP)
    (app / "pyproject.toml").write_text(
        app_project({}).replace("fedlens.deploy.flower_app", "empty")
    )
    meter, home = Meter(port := free_port()), {"FLWR_HOME": str(Path.cwd())}
    Path("config.toml").write_text(
        f'[superlink.own]\naddress = "{LOOPBACK}:{port}"\ninsecure = true'
    )
    link = ["flower-superlink", "--insecure", "--disable-runtime-dependency-installation"]
    stack.enter_context(running([*link, "--port", port], Path("link.log"), home)).wait_for(
        LOOPBACK, port
    )
    for name in SITES:
        node = [
            "flower-supernode",
            "--insecure",
            "--superlink",
            meter.address,
            "--port",
            free_port(),
        ]
        stack.enter_context(running(node, Path(f"{name}.log"), home))
    return per_round(["flwr", "run", str(app), "own", "--stream"], meter, home)


def deployed(stack: ExitStack) -> dict[str, dict[str, float]]:
    def fedlens(*words: str) -> None:
        subprocess.run(["fedlens", *words], env=environment({}), check=True, capture_output=True)

    meter = Meter(port := free_port())
    fedlens("coordinator", "init", meter.address, f"--listen={LOOPBACK}:{port}")
    for seed, name in enumerate(SITES):
        own = (f"--folder={name}", "data.synthetic.patients=14", f"data.synthetic.seed={seed}")
        fedlens(
            "site",
            "init",
            name,
            "--invitation=coordinator/invitation.json",
            *own,
            "policy.min_count=2",
            "policy.require_secure_aggregation=false",
            "policy.require_dp=false",
            "policy.approval=false",
        )
        fedlens("coordinator", "add", f"{name}/site.pub")
    service = stack.enter_context(running(["fedlens", "coordinator", "start"], Path("hub.log")))
    service.wait_for(LOOPBACK, port)
    for name in SITES:
        command = ["fedlens", "site", "start", f"--folder={name}"]
        stack.enter_context(running(command, Path(f"{name}.log"), {"OMP_NUM_THREADS": "1"}))
    command = ["fedlens", "coordinator", "run", *LIGHT]
    return {name: per_round([*command, *words], meter, {}) for name, words in CASES.items()}


def rounds(_: dict[str, Any]) -> bool:
    with ExitStack() as stack:
        rows = {"Flower, empty": empty_flower(stack)}
    with ExitStack() as stack:
        rows |= deployed(stack)
    print(pd.DataFrame(rows).T.to_string())
    return True
