"""Hosts in network namespaces. Whatever one sends to any other address is counted, and dropped."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin")
PATIENCE = 300


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, what() if callable(what) else what
        time.sleep(0.05)


class Started:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        def has_it():
            ended = self.process.poll() is not None
            found = self.output.count(text) >= times
            assert found or not ended, self.output
            return found

        wait_until(has_it, lambda: self.output)
        return self

    def finish(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output
        return self.output

    def kill(self):
        self.process.kill()
        self.process.wait()


class Host:
    def __init__(self, folder):
        self.name, self.folder = f"fedlens-{uuid.uuid4().hex[:8]}", folder
        if not IP or subprocess.run([IP, "netns", "add", self.name]).returncode:
            pytest.skip("network namespaces need iproute2 and root")
        folder.mkdir(parents=True, exist_ok=True)
        self.variables = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        self.variables.pop("MLFLOW_TRACKING_URI", None)
        self.variables |= {"FEDLENS_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
        self.variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.ip("link set lo up")
        self.ip("link add sink type veth peer name drain")
        for end in ("sink", "drain"):
            self.ip(f"link set {end} addrgenmode none")
            self.ip(f"link set {end} up")
        self.ip("address add 10.89.0.2/30 dev sink")
        self.ip("neighbour add 10.89.0.1 lladdr 02:00:00:00:00:01 dev sink")
        self.ip("route add default via 10.89.0.1")
        self.ip("route add unreachable 10.88.0.0/16")

    def ip(self, words):
        return subprocess.check_output([IP, "-n", self.name, *words.split()], text=True)

    @property
    def stray_packets(self):
        return json.loads(self.ip("-j -s link show sink"))[0]["stats64"]["tx"]["packets"]

    @property
    def processes(self):
        pids = subprocess.check_output([IP, "netns", "pids", self.name], text=True).split()
        return [int(pid) for pid in pids]

    def start(self, *words, **variables):
        log = self.folder / f"{uuid.uuid4().hex[:8]}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [IP, "netns", "exec", self.name, *map(str, words)],
                cwd=self.folder,
                env=self.variables | variables,
                stdout=output,
                stderr=output,
            )
        return Started(process, log)

    def run(self, *words, status=0, **variables):
        return self.start(*words, **variables).finish(status)

    def remove(self):
        for pid in self.processes:
            try:
                psutil.Process(pid).kill()
            except psutil.NoSuchProcess:
                continue
        subprocess.run([IP, "netns", "delete", self.name], check=True)


def wire(hub, address, spoke, number):
    """The spoke reaches the hub at this address, and nothing else."""
    hub.ip(f"link add to{number} type veth peer name uplink netns {spoke.name}")
    hub.ip(f"address add 10.88.{number}.1/24 dev to{number}")
    hub.ip(f"link set to{number} up")
    spoke.ip(f"address add 10.88.{number}.2/24 dev uplink")
    spoke.ip("link set uplink up")
    spoke.ip(f"route add {address} via 10.88.{number}.1")
