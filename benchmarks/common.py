"""What the benchmarks share."""

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats


def chosen_cases(parser: argparse.ArgumentParser, known: Collection[str]) -> argparse.Namespace:
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(known)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"no such case: {', '.join(unknown)}")
    arguments.cases = arguments.cases or list(known)
    return arguments


@cache
def busi_params() -> dict[str, Any]:
    """Return params for FedAvg with its defaults on all of BUSI, malignant against the rest."""
    folder = Path(os.environ.get("FEDLENS_TEST_DATA", "data")).absolute() / "busi"
    if not folder.is_dir():
        sys.exit(f"Error: {folder} does not exist. Set FEDLENS_TEST_DATA to the folder with busi/.")
    data = {"sites": {"busi": {"path": str(folder)}}, "relabel": {"normal": "benign"}}
    return {"data": data, "train": {"strategy": "fedavg"}}


@contextmanager
def scratch_project(cache: Path | None = None) -> Iterator[Path]:
    """An empty working folder and tracking store, and an empty cache unless one is given."""
    with tempfile.TemporaryDirectory(prefix="fedlens-") as folder, chdir(folder):
        os.environ["FEDLENS_CACHE"] = str(cache or Path(folder, "cache"))
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        yield Path(folder)


def describe_machine() -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def with_interval(values: Sequence[float] | np.ndarray) -> str:
    mean = float(np.mean(values))
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return (
        f"{mean:.3f} (95% interval {mean - reach:.3f} to {mean + reach:.3f}, {len(values)} seeds)"
    )


def report(title: str, values: Sequence[float] | np.ndarray, target: float) -> bool:
    met = bool(np.mean(values) >= target)
    print(
        f"{title}: {with_interval(values)}; target {target}: {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met
