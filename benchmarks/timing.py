"""The time and peak memory of a fresh process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BASELINE = Path(__file__).with_name("plain_flower.py").absolute()
TRAIN = "import fedlens, json, sys; fedlens.train(fedlens.load_params(*json.loads(sys.argv[1])))"
ROUNDS = 20


class Timing(NamedTuple):
    seconds: float
    peak_gb: float
    extended: bool = False

    def __str__(self) -> str:
        return f"{self.seconds:.1f}{'*' * self.extended}"


def timed(label: str, *arguments: str) -> Timing:
    # Importing fedlens here has set this; each timed process must make its own choice.
    environment = {k: v for k, v in os.environ.items() if k != "THP_MEM_ALLOC_ENABLE"}
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            output.seek(0)
            sys.exit(f"{label} failed:\n{output.read()[-3000:]}")
    print(f"  {label}: {seconds:.1f} s", flush=True)
    return Timing(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024))
