"""fedlens beside plain Flower, on the same split and work: `make bench [CASES="cold warm"]`.

BUSI, ResNet-18 at 224 px, 2 clients, 20 rounds of 3 epochs, on the CPU. Each time is that of a
fresh process. Slow cases are timed at two short lengths and extended along that line.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pandas as pd

import fedlens
from benchmarks import daily, deployed, gpu, peers, secure_sums, studies
from benchmarks.common import busi_params, chosen_cases, describe_machine, scratch_project
from benchmarks.timing import BASELINE, ROUNDS, TRAIN, Timing, timed

MEMORY_LIMIT_GB = 3
STUDY_CASES = {
    "script": peers.script,
    "flower": peers.cached_flower,
    "grid": studies.grid,
    "clients": studies.clients,
    "secure": secure_sums.overhead,
    "deployed": deployed.rounds,
    "kernel": daily.further_runs,
    "auto": daily.auto_with_folds,
    "patches": daily.many_patches,
}


@dataclass(frozen=True)
class Case:
    title: str
    freeze: str
    warm: bool
    target: float
    precision: str = "auto"


CASES = {
    "cold": Case("frozen, empty cache", "full", False, 40),
    "warm": Case("frozen, warm cache", "full", True, 250),
    "most": Case("last stage trains", "most", False, 2),
    "none": Case("nothing frozen", "none", False, 0.9),
    "mixed": Case("nothing frozen, bfloat16", "none", False, 1.8, "mixed"),
    "cold-mixed": Case("frozen, empty cache, bfloat16", "full", False, 60, "mixed"),
}


def extended(measure: Callable[[int], Timing], lengths: tuple[int, int]) -> Timing:
    short, long = map(measure, lengths)
    per_round = (long.seconds - short.seconds) / (lengths[1] - lengths[0])
    return Timing(long.seconds + per_round * (ROUNDS - lengths[1]), long.peak_gb, extended=True)


@cache
def time_baseline(freeze: str, rounds: int, autocast: bool = False) -> Timing:
    options = [f"--freeze={freeze}", f"--rounds={rounds}", *["--autocast"] * autocast]
    return timed(f"plain Flower, {' '.join(options)}", str(BASELINE), "split.csv", *options)


def time_fedlens(params: dict[str, Any], case: Case, rounds: int) -> Timing:
    if not case.warm:
        shutil.rmtree("cache")
    overrides = {"model.freeze": case.freeze, "train.rounds": rounds, "runtime.device": "cpu"}
    overrides["runtime.precision"] = case.precision
    label = f"fedlens, {case.title}, {rounds} round(s)"
    return timed(label, "-c", TRAIN, json.dumps([params, overrides]))


def measure(params: dict[str, Any], case: Case, lengths: tuple[int, int]) -> dict[str, object]:
    if case.freeze == "full":
        if case.warm:
            time_fedlens(params, case, ROUNDS)
        repeats = sorted(time_fedlens(params, case, ROUNDS) for _ in range(3))
        ours = repeats[1]
    else:
        ours = extended(partial(time_fedlens, params, case), lengths)
    theirs = extended(partial(time_baseline, case.freeze), lengths)
    speedup = theirs.seconds / ours.seconds
    fair = (
        ""
        if case.precision == "auto"
        else extended(partial(time_baseline, case.freeze, autocast=True), lengths)
    )
    return {
        "case": case.title,
        "plain Flower (s)": str(theirs),
        "with autocast (s)": str(fair),
        "fedlens (s)": str(ours),
        "speed-up": f"{speedup:.2f}",
        "target": case.target,
        "peak (GB)": f"{ours.peak_gb:.2f}",
        "met": speedup >= case.target and ours.peak_gb < MEMORY_LIMIT_GB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs=2, default=(1, 2), metavar="ROUNDS")
    arguments = chosen_cases(parser, [*CASES, *STUDY_CASES, "gpu"])
    if "gpu" in arguments.cases:  # It needs no data and no weights, so it comes first.
        agrees = gpu.beside_plain_flower()
        if arguments.cases == ["gpu"]:
            sys.exit(0 if agrees else 1)
    params, lengths = busi_params(), tuple(arguments.lengths)
    with scratch_project():
        # The baseline scores its test images in each round; we score as many validation images.
        manifest = fedlens.prepare(fedlens.load_params(params)).manifest
        split = manifest.query("split != 'val'").assign(site=manifest["client"])
        split[["path", "label", "site", "split"]].to_csv("split.csv", index=False)
        small = {"train.rounds": 1, "data.image.size": 32}
        timed("creating the store and fetching weights", "-c", TRAIN, json.dumps([params, small]))
        print(describe_machine())
        met = [STUDY_CASES[case](params) for case in arguments.cases if case in STUDY_CASES]
        rows = [measure(params, CASES[case], lengths) for case in arguments.cases if case in CASES]
    if rows:
        print(f"\n{pd.DataFrame(rows).to_string(index=False)}")
        print(f"* Timed at {lengths[0]} and {lengths[1]} rounds, and extended to {ROUNDS}.")
        print("Unstarred times are the median of three whole runs.")
    sys.exit(0 if all([*met, *(row["met"] for row in rows)]) else 1)


if __name__ == "__main__":
    main()
