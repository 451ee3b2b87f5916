"""The waits of a working day: further runs in a kernel, `auto` with folds, and many images."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

import fedlens
from benchmarks.timing import TRAIN, timed
from fedlens.progress import quiet
from fedlens.storage.run_index import size_of

COMPARE = TRAIN.replace("fedlens.train(", "fedlens.compare(fedlens.train(") + ").table"


def further_runs(params: dict[str, Any]) -> bool:
    seconds = []
    for seed in range(6):
        began = time.perf_counter()
        with quiet():
            fedlens.train(fedlens.load_params(params, {"seed": seed, "runtime.device": "cpu"}))
        seconds.append(time.perf_counter() - began)
    print(f"Each further run in one kernel: {np.median(seconds[1:]):.1f} s; target 2 s")
    return bool(np.median(seconds[1:]) < 2)


def auto_with_folds(params: dict[str, Any]) -> bool:
    """BUSI and BUS-UCLM, in five folds and with both baselines."""
    uclm = Path(params["data"]["sites"]["busi"]["path"]).with_name("bus-uclm")
    site = {"path": str(uclm / "images"), "sheet": str(uclm / "INFO.csv")}
    overrides = {"data.sites.uclm": site, "data.split.folds": 5, "train.strategy": "auto"}
    fedlens.prepare(fedlens.load_params(params, overrides))
    shutil.rmtree("cache/arrays-v1")
    words = ("-c", COMPARE, json.dumps([params, overrides]))
    cold = timed("auto, cold", *words)
    parts = (fedlens.load_run(run_id) for run_id in fedlens.list_runs(parts=True)["run_id"])
    frozen = max(run.history["cache_seconds"].sum() for run in parts if run.auto)
    warm = timed("auto, warm", *words)
    print(f"Cold: {cold.seconds / frozen:.2f} times the frozen pass of {frozen:.0f} s; target 1.3")
    print(f"Warm: {warm.seconds:.0f} s; target 30 s")
    return cold.seconds <= 1.3 * frozen and warm.seconds <= 30


def many_patches(params: dict[str, Any]) -> bool:
    """HAM10000 with a lesion head, and a cache that is too small for its patch features."""
    ham, cap = Path(params["data"]["sites"]["busi"]["path"]).with_name("ham10000"), 0.6
    site = {"path": str(ham / "images"), "sheet": str(ham / "HAM10000_metadata")}
    settings = {
        "data.image.size": 96,
        "model.features": ["layers", "lesion"],
        "model.most_masks": 300,
    }
    settings |= {
        "train.strategy": "closed_form",
        "runtime.cache_gb": cap,
        "data.duplicates": "exact",
    }
    shutil.rmtree("cache")
    run = timed(
        "10,015 images", "-c", TRAIN, json.dumps([{"data": {"sites": {"ham": site}}}, settings])
    )
    used = size_of([Path("cache/arrays-v1")]) / 1e9
    print(f"The cache holds {used:.2f} GB of {cap}; peak memory is {run.peak_gb:.2f} GB of 3")
    return used <= cap and run.peak_gb <= 3
