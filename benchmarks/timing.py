"""The time and peak memory of a fresh process."""

import json
import os
import resource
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
    # A process's peak starts at its parent's, so a small one stands between.
    command = [sys.executable, "-P", __file__, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{label} failed:\n{done.stderr[-3000:]}")
    found = Timing(*json.loads(done.stdout))
    print(f"  {label}: {found.seconds:.1f} s, {found.peak_gb:.2f} GB", flush=True)
    return found


def peak_gb(of: int) -> float:
    """`of` is `resource.RUSAGE_SELF` or `RUSAGE_CHILDREN`."""
    return resource.getrusage(of).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def main() -> None:
    # A pipe would stay open for as long as any helper of Ray's outlives the process.
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=output, stderr=output)
        print(json.dumps([time.perf_counter() - began, peak_gb(resource.RUSAGE_CHILDREN)]))
        output.seek(0)
        sys.stderr.buffer.write(output.read())
    sys.exit(bool(status))


if __name__ == "__main__":
    main()
